import enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmline.engine.step import Step

_Array = NDArray[Any]
_Score = tuple[int, NDArray[np.int32], NDArray[np.float32]]
_Outcome = tuple[list[int], list[_Score], list[_Score], bool]

PANEL: int
BLOCK_TOKENS: int

def padded_width(width: int, /) -> int: ...
def quantized_row_bytes(width: int, /) -> int: ...
def head_cache_bytes(head_size: int, element_bytes: int, /) -> int: ...
def instruction_sets() -> list[str]: ...

class Format(enum.Enum):
    int8 = ...
    bfloat16 = ...
    float16 = ...
    float32 = ...

class Activation(enum.Enum):
    silu = ...
    gelu = ...
    gelu_tanh = ...
    relu = ...

class Weights:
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

class Kind(enum.Enum):
    linear = ...
    embed = ...
    norm = ...

class Site:
    def __init__(self, index: int, kind: Kind, inputs: int, outputs: int, /) -> None: ...

class Patch:
    def __init__(
        self,
        site: Site,
        replaced: Weights | None,
        down: Weights | None,
        up: Weights | None,
        scale: _Array | None,
        shift: _Array | None,
    ) -> None: ...

class Adapter:
    def __init__(self, patches: list[Patch], /) -> None: ...

class RowOp:
    @staticmethod
    def embed(module: int, table: Weights, by_position: bool, y: _Array, /) -> RowOp: ...
    @staticmethod
    def angles(frequencies: _Array, factor: float, y: _Array, /) -> RowOp: ...
    @staticmethod
    def rope(x: _Array, angles: _Array, y: _Array, /) -> RowOp: ...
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
    def activate(kind: Activation, x: _Array, times: _Array | None, y: _Array) -> RowOp: ...
    @staticmethod
    def quantize(x: _Array, factors: _Array, y: _Array, /) -> RowOp: ...
    @staticmethod
    def select(x: _Array, y: _Array, /) -> RowOp: ...

class Stage:
    @staticmethod
    def rows(ops: list[RowOp], /) -> Stage: ...
    @staticmethod
    def linears(linears: list[Linear], /) -> Stage: ...
    @staticmethod
    def attention(
        queries: _Array,
        keys: _Array,
        values: _Array,
        head_size: int,
        scale: float,
        cache: _Array,
        float32_cache: bool,
        y: _Array,
        /,
    ) -> Stage: ...

class Graph:
    def __init__(self, body: list[Stage], tail: list[Stage], logits: _Array, /) -> None: ...

class Replay:
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    def run(
        self, graph: Graph, step: Step, adapters: tuple[Adapter | None, ...], /
    ) -> list[_Outcome]: ...
    def apply(self, stage: Stage, step: Step, /) -> None: ...
    def pack_int8(
        self, rows: _Array, factors: _Array, panels: _Array, scales: _Array, /
    ) -> None: ...
    def interrupt(self) -> None: ...
