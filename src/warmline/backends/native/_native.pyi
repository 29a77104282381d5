import enum
from collections.abc import Callable
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from warmline.engine.step import Step

_Array = NDArray[Any]
_Score = tuple[int, NDArray[np.int32], NDArray[np.float32]]
_Outcome = tuple[list[int], list[_Score], list[_Score], bool, _Array | None]

PANEL: int
BLOCK_TOKENS: int
EXCHANGE_COUNT_BYTES: int

def move_to_nodes(rows: _Array, nodes: list[int], /) -> bool: ...
def padded_width(width: int, /) -> int: ...
def quantized_row_bytes(width: int, /) -> int: ...
def activation_blocks_bytes(width: int, /) -> int: ...
def head_cache_bytes(head_size: int, format: CacheFormat, /) -> int: ...
def latent_cache_bytes(latent_size: int, rope_size: int, format: CacheFormat, /) -> int: ...
def delta_block_floats(key_size: int, value_size: int, /) -> int: ...
def instruction_sets() -> list[str]: ...

class Format(enum.Enum):
    int4 = ...
    int8 = ...
    bfloat16 = ...
    float16 = ...
    float32 = ...

class CacheFormat(enum.Enum):
    int8 = ...
    int16 = ...
    float32 = ...

class EmbedBy(enum.Enum):
    token = ...
    position = ...
    token_type = ...

class PoolingMode(enum.Enum):
    mean = ...
    mean_sqrt_len_tokens = ...
    weightedmean = ...
    max = ...
    lasttoken = ...

class GraphOutput(enum.Enum):
    logits = ...
    first_row = ...
    last_row = ...
    every_row = ...

class Activation(enum.Enum):
    none = ...
    sigmoid = ...
    tanh = ...
    silu = ...
    gelu = ...
    gelu_tanh = ...
    relu2 = ...
    relu = ...

class StoredFormat:
    @overload
    def __init__(self, name: str, code_table: list[int], /) -> None: ...
    @overload
    def __init__(
        self, block_inputs: int, bits: int, has_zero_points: bool, scales: Format, is_fp8: bool, /
    ) -> None: ...
    def panel_bytes(self, inputs: int, /) -> int: ...
    @property
    def activation_group(self) -> int: ...

class Weights:
    @overload
    def __init__(
        self, format: StoredFormat, inputs: int, outputs: int, panels: _Array, bias: _Array | None
    ) -> None: ...
    @overload
    def __init__(
        self,
        format: Format,
        inputs: int,
        outputs: int,
        panels: _Array,
        scales: _Array | None,
        bias: _Array | None,
    ) -> None: ...

class Linear:
    def __init__(
        self, module: int, weights: Weights, x: _Array, quantized: _Array | None, y: _Array
    ) -> None: ...

class Experts:
    def __init__(
        self,
        module: int,
        weights: list[Weights],
        x: _Array | None,
        quantized: _Array | None,
        y: _Array | None,
    ) -> None: ...

class Glu:
    def __init__(self, kind: Activation, limit: float, bound: float, /) -> None: ...

class State:
    def __init__(self, blocks: _Array, group: int, /) -> None: ...

class Kind(enum.Enum):
    linear = ...
    embed = ...
    norm = ...

class ModuleId:
    def __init__(
        self, index: int, kind: Kind, inputs: int, outputs: int, expert: int, /
    ) -> None: ...

class Patch:
    def __init__(
        self,
        target: ModuleId,
        replaced: Weights | None,
        down: Weights | None,
        up: Weights | None,
        scale: _Array | None,
        shift: _Array | None,
    ) -> None: ...

class Adapter:
    def __init__(self, patches: list[Patch], /) -> None: ...

class Routing:
    def __init__(
        self,
        is_sigmoid: bool,
        normalize: bool,
        epsilon: float,
        scale: float,
        groups: int,
        top_groups: int,
        group_top_k: int,
        /,
    ) -> None: ...

class RowOp:
    @staticmethod
    def embed(
        module: int, table: Weights, smoothing: _Array | None, by: EmbedBy, y: _Array, /
    ) -> RowOp: ...
    @staticmethod
    def angles(frequencies: _Array, factor: float, y: _Array, axes: list[int] = ...) -> RowOp: ...
    @staticmethod
    def image_embedding(x: _Array, column: int, is_added: bool, y: _Array, /) -> RowOp: ...
    @staticmethod
    def clamp(x: _Array, low: _Array, high: _Array, y: _Array, /) -> RowOp: ...
    @staticmethod
    def attention_temperature(beta: float, period: int, y: _Array, /) -> RowOp: ...
    @staticmethod
    def rope(
        x: _Array, angles: _Array, head_size: int, interleaved: bool, y: _Array, /
    ) -> RowOp: ...
    @staticmethod
    def add(a: _Array, b: _Array, y: _Array, /) -> RowOp: ...
    @staticmethod
    def norm(
        module: int,
        x: _Array,
        weight: _Array,
        bias: _Array | None,
        centre: bool,
        epsilon: float,
        y: _Array,
    ) -> RowOp: ...
    @staticmethod
    def activate(
        kind: Activation, x: _Array, times: _Array | None, limit: float, y: _Array
    ) -> RowOp: ...
    @staticmethod
    def clamped_swiglu(
        gate: _Array, up: _Array, limit: float, bound: float, y: _Array, /
    ) -> RowOp: ...
    @staticmethod
    def quantize(x: _Array, factors: _Array, route: _Array | None, y: _Array, /) -> RowOp: ...
    @staticmethod
    def quantize_blocks(
        x: _Array, inputs: int, group: int, orders: _Array | None, route: _Array | None, y: _Array
    ) -> RowOp: ...
    @staticmethod
    def pick(x: _Array, period: int, offset: int, y: _Array, /) -> RowOp: ...
    @staticmethod
    def route(
        logits: _Array,
        routing: Routing,
        correction_bias: _Array | None,
        expert_scales: _Array | None,
        y: _Array,
        /,
    ) -> RowOp: ...
    @staticmethod
    def mix(x: _Array, route: _Array, y: _Array, /) -> RowOp: ...
    @staticmethod
    def select(x: _Array, y: _Array, /) -> RowOp: ...
    @staticmethod
    def join(parts: list[_Array], factor: float, y: _Array, /) -> RowOp: ...
    @staticmethod
    def spread(x: _Array, ids: list[int], y: _Array, /) -> RowOp: ...
    @staticmethod
    def keep(x: _Array, store: _Array, /) -> RowOp: ...
    @staticmethod
    def recall(store: _Array, lag: int, y: _Array, /) -> RowOp: ...

class Stage:
    @staticmethod
    def rows(ops: list[RowOp], /) -> Stage: ...
    @staticmethod
    def linears(linears: list[Linear], /) -> Stage: ...
    @staticmethod
    def experts(route: _Array, projections: list[Experts], /) -> Stage: ...
    @staticmethod
    def expert_mlps(
        route: _Array,
        projections: list[Experts],
        glu: Glu,
        down: Experts,
        factors: _Array | None,
        orders: _Array | None,
    ) -> Stage: ...
    @staticmethod
    def attention(
        queries: _Array,
        keys: _Array | None,
        values: _Array | None,
        head_size: int,
        scale: float,
        window: int,
        lag: int,
        cache: State,
        format: CacheFormat,
        y: _Array,
        /,
        soft_cap: float = 0,
        sinks: _Array | None = None,
        sees_images: bool = False,
    ) -> Stage: ...
    @staticmethod
    def latent_attention(
        queries: _Array,
        rope_queries: _Array,
        latents: _Array,
        rope_keys: _Array,
        scale: float,
        lag: int,
        cache: State,
        format: CacheFormat,
        y: _Array,
        /,
    ) -> Stage: ...
    @staticmethod
    def mamba2(
        x: _Array,
        dt: _Array,
        a_log: _Array,
        dt_bias: _Array,
        skip: _Array,
        b: _Array,
        c: _Array,
        state_size: int,
        dt_min: float,
        dt_max: float,
        state: State,
        y: _Array,
        /,
    ) -> Stage: ...
    @staticmethod
    def convolve(
        x: _Array, weights: _Array, bias: _Array | None, head_size: int, recent: State, y: _Array, /
    ) -> Stage: ...
    @staticmethod
    def delta_rule(
        queries: _Array,
        keys: _Array,
        values: _Array,
        decays: _Array,
        rates: _Array,
        decay_logs: _Array,
        decay_shifts: _Array,
        key_size: int,
        state: State,
        y: _Array,
        /,
    ) -> Stage: ...
    @staticmethod
    def encoder_attention(
        queries: _Array,
        keys: _Array,
        values: _Array,
        head_size: int,
        scale: float,
        before: int,
        after: int,
        bias: _Array | None,
        buckets: list[int],
        format: CacheFormat,
        y: _Array,
        /,
    ) -> Stage: ...
    @staticmethod
    def pool(mode: PoolingMode, x: _Array, y: _Array, /) -> Stage: ...
    @staticmethod
    def gather(x: _Array, widths: list[int], slots: int, y: _Array, /) -> Stage: ...

class Graph:
    def __init__(
        self, body: list[Stage], tail: list[Stage], result: _Array, output: GraphOutput = ..., /
    ) -> None: ...
    @property
    def seconds(self) -> list[float]: ...

class Replay:
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    @property
    def threads(self) -> int: ...
    def run(
        self, graph: Graph, step: Step, adapters: tuple[Adapter | None, ...], /
    ) -> list[_Outcome]: ...
    def apply(self, stage: Stage, step: Step, /) -> None: ...
    def pack(
        self, format: Format, rows: _Array, factors: _Array, panels: _Array, scales: _Array, /
    ) -> bool: ...
    def column_squares(self, rows: _Array, sums: _Array, /) -> bool: ...
    def pin(self, thread: int, processors: list[int], /) -> bool: ...
    def observe(self, observer: Callable[[int, float], object] | None) -> None: ...
    def repack(
        self, format: StoredFormat, inputs: int, blocks: _Array, panels: _Array, /
    ) -> bool: ...
    def join(
        self, rank: int, memory: _Array, transport: Callable[[int, int], None] | None, /
    ) -> None: ...
    def interrupt(self) -> None: ...
