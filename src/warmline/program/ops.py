"""The ops that models are traced into. Values are float32, one row per token."""

from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Literal, NamedTuple, get_args

ActivationKind = Literal["none", "sigmoid", "tanh", "silu", "gelu", "gelu_tanh", "relu", "relu2"]
EmbedBy = Literal["token", "position", "token_type"]
# By sentence-transformers' names. Its "cls" needs no op: a pooled result is read at that row.
PoolingMode = Literal["mean", "mean_sqrt_len_tokens", "weightedmean", "max", "lasttoken"]
MergeMode = Literal["concat", "interleave", "mean"]
POOLING_MODES: tuple[PoolingMode, ...] = get_args(PoolingMode)


@dataclass(frozen=True)
class Value:
    """Some columns of an op's output."""

    source: int
    width: int
    offset: int = 0


class Part(NamedTuple):
    """The rows of a tensor that one tensor-parallel rank holds: these ranges, concatenated."""

    runs: tuple[range, ...]
    of: int  # rows in the whole


class FusedIn(NamedTuple):
    """Where a matrix lies in a larger one, which transformers has in its place."""

    name: str
    rows: Part
    stride: int = 0  # in rows, from one head's matrix to the next
    transposed: bool = False  # those rows are the matrix's columns

    def of_head(self, head: int) -> "FusedIn":
        shift = head * self.stride
        runs = tuple(range(run.start + shift, run.stop + shift) for run in self.rows.runs)
        return self._replace(rows=Part(runs, self.rows.of))


@dataclass(frozen=True)
class Tensor:
    """A weight that the checkpoint must hold. A matrix's shape is (outputs, inputs)."""

    name: str
    shape: tuple[int, ...]
    transposed: bool = False  # stored as (inputs, outputs)
    tied_to: str | None = None  # the tensor to use if the checkpoint leaves this one out
    fill: float | tuple[float, ...] | None = None  # makes it a constant, which no checkpoint holds
    plus: float = 0  # added to the stored values, as for Gemma's RMSNorm, which scales by 1 + w
    part: Part | None = None
    fused_in: FusedIn | None = None

    @property
    def whole(self) -> "Tensor":
        shape = (self.part.of, *self.shape[1:]) if self.part else self.shape
        return replace(self, shape=shape, part=None)

    @property
    def fused_rows(self) -> "Tensor":
        """The part of the fused matrix that holds the whole of this one."""
        assert self.fused_in
        shape = self.whole.shape[::-1] if self.fused_in.transposed else self.whole.shape
        return Tensor(self.fused_in.name, shape, part=self.fused_in.rows)


class CacheGroup(IntEnum):
    """Layers that keep their state for equally long share a pool of blocks, and a block table."""

    FULL = 0  # attention over every earlier position
    WINDOW = 1  # sliding-window attention
    RECURRENT = 2  # linear attention, and short convolutions


@dataclass(frozen=True)
class State:
    """One layer's cache. `window` is how many past positions it reads; None means all."""

    heads: int
    head_size: int
    window: int | None
    first_head: int = field(default=0, kw_only=True)  # the index of this rank's first head

    @property
    def group(self) -> CacheGroup:
        return CacheGroup.RECURRENT


@dataclass(frozen=True)
class PagedState(State):
    """A paged KV cache: a key and a value for each position."""

    @property
    def group(self) -> CacheGroup:
        return CacheGroup.WINDOW if self.window else CacheGroup.FULL


@dataclass(frozen=True)
class LatentState(PagedState):
    """MLA's cache: for each position, one latent of `head_size` and one RoPE key, for all heads."""

    rope_size: int


@dataclass(frozen=True)
class ConvState(State):
    """The last `window` inputs of a short causal convolution."""


@dataclass(frozen=True)
class RecurrentState(State):
    """The state of linear attention: one matrix of `key_size` by `head_size` per head."""

    key_size: int


@dataclass(frozen=True)
class Op:
    inputs: tuple[Value, ...]
    output: Value


@dataclass(frozen=True)
class Module(Op):
    """An op with weights, named as in the checkpoint."""

    name: str
    weight: Tensor
    bias: Tensor | None

    @property
    def weights(self) -> list[Tensor]:
        return [self.weight]

    @property
    def biases(self) -> list[Tensor]:
        return [self.bias] if self.bias else []

    @property
    def channels(self) -> int:
        """The length of a per-channel scale or bias: the output's width, or a norm's weight's."""
        return self.weight.shape[0] if isinstance(self, Norm) else self.output.width


@dataclass(frozen=True)
class Embed(Module):
    by: EmbedBy


@dataclass(frozen=True)
class Linear(Module):
    pass


@dataclass(frozen=True)
class Experts(Module):
    """A grouped GEMM: one linear for each expert that the second input, a `Route`, chose.

    A row's top-k outputs are concatenated. Its input is one vector for all k experts (gate_proj,
    up_proj), or k concatenated vectors (down_proj).
    """

    count: int  # of experts; `weight` and `bias` name expert 0's

    @property
    def weights(self) -> list[Tensor]:
        return self._for_each_expert(self.weight)

    @property
    def biases(self) -> list[Tensor]:
        return self._for_each_expert(self.bias) if self.bias else []

    @property
    def slots(self) -> int:
        """The router's top k."""
        return self.inputs[1].width // 2

    @property
    def shares_input(self) -> bool:
        return self.inputs[0].width == self.weight.shape[1]

    def _for_each_expert(self, first: Tensor) -> list[Tensor]:
        head, _, tail = first.name.rpartition(".0.")
        fused = first.fused_in
        return [
            replace(first, name=f"{head}.{i}.{tail}", fused_in=fused and fused.of_head(i))
            for i in range(self.count)
        ]


@dataclass(frozen=True)
class Vector(Module):
    """A weight, flattened, as the value of every row."""


@dataclass(frozen=True)
class Norm(Module):
    """RMSNorm or LayerNorm. With a weight narrower than the input, per head, as in QK-norm."""

    centre: bool  # subtracts the mean, which makes it LayerNorm
    epsilon: float


@dataclass(frozen=True)
class RopeTable(Op):
    """RoPE's cosines, then its sines, for the row's position, all times `factor`."""

    frequencies: tuple[float, ...]
    factor: float


@dataclass(frozen=True)
class MultimodalRopeTable(RopeTable):
    """M-RoPE: each frequency turns with the row's position on one axis: time, height or width."""

    axes: tuple[int, ...]


@dataclass(frozen=True)
class Rope(Op):
    """Applies RoPE (rotate-half) to each head's first channels. The second input is a table."""

    head_size: int
    interleaved: bool = False  # reads pairs (2i, 2i + 1), and writes them in rotate-half order


@dataclass(frozen=True)
class AttentionTemperature(Op):
    """Llama 4's factor on the queries, one per row: 1 + beta * ln(1 + position // period)."""

    beta: float
    period: int


@dataclass(frozen=True)
class Add(Op):
    pass


@dataclass(frozen=True)
class ImageEmbedding(Op):
    """Changes only image tokens: their embedding, from `column` on, replaces the input or adds."""

    column: int
    is_added: bool


@dataclass(frozen=True)
class Clamp(Op):
    """Holds the first input between the other two, which are scalars."""


@dataclass(frozen=True)
class Activate(Op):
    """act(first input), times the second if there is one, as in SwiGLU. It may be a scalar."""

    kind: ActivationKind
    limit: float = 1.0  # gives limit * act(x / limit); with tanh, a soft cap


@dataclass(frozen=True)
class ClampedSwiglu(Activate):
    """gpt-oss's: act(min(gate, bound)) * (clamp(up, -bound, bound) + 1)."""

    bound: float = field(kw_only=True)


@dataclass(frozen=True)
class StridedSlice(Op):
    """From every `period` columns, the same few, which start at `offset`."""

    period: int
    offset: int


@dataclass(frozen=True)
class Routing:
    """How a mixture of experts turns router logits into k experts and their weights.

    A softmax over the top k logits alone equals a softmax over all of them, then `normalize`.
    """

    experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True  # divides the top k scores by their sum plus `epsilon`
    epsilon: float = 0.0
    scale: float = 1.0  # routed_scaling_factor, which is applied last
    # DeepSeek's group-limited routing: experts are chosen only from the best `top_groups`.
    groups: int = 1
    top_groups: int = 1
    group_top_k: int = 2  # a group's score is the sum of this many of its best experts' scores


@dataclass(frozen=True)
class Route(Op):
    """From router logits to the top k experts' indices, followed by their weights.

    Up to two more inputs have one number per expert. A correction bias is added to the scores to
    choose experts, but not to weight them. Expert scales, which come last, multiply the weights.
    """

    routing: Routing
    has_correction_bias: bool


@dataclass(frozen=True)
class CombineExperts(Op):
    """The sum of the top-k experts' outputs, weighted by the `Route` in the second input."""


@dataclass(frozen=True)
class Stateful(Op):
    layer: int  # the index of its cache
    state: State


@dataclass(frozen=True)
class Attention(Stateful):
    """Causal attention over queries, keys and values. With queries alone, it reads the KV cache
    of an earlier layer (cross-layer KV sharing)."""

    scale: float
    window: int | None = None  # the sliding window: positions that a query sees, its own included
    lag: int = 0  # a draft head has no rows for a sequence's first `lag` positions
    soft_cap: float | None = None  # scores become soft_cap * tanh(score / soft_cap)
    has_sinks: bool = False  # the last input: one more logit per head, in the softmax's denominator


@dataclass(frozen=True)
class ImageAttention(Attention):
    """Causal, except that an image's tokens also see the rest of their image."""


@dataclass(frozen=True)
class LatentAttention(Stateful):
    """MLA with absorbed weights. Inputs: each head's latent query and RoPE query, then the latent
    and the RoPE key. Each head's output is a weighted sum of latents."""

    state: LatentState
    scale: float
    lag: int = 0  # as in `Attention`


@dataclass(frozen=True)
class CausalConv1d(Stateful):
    """Depthwise. Inputs: x, each channel's taps (the current position's last), and any bias."""


@dataclass(frozen=True)
class DeltaRule(Stateful):
    """Gated DeltaNet. Inputs: queries, keys, values, the gates a and b, A_log and dt_bias."""

    state: RecurrentState


@dataclass(frozen=True)
class Mamba2(Stateful):
    """The selective scan (SSD). Inputs: x, dt, A_log, dt_bias and D by head; B and C by group."""

    state: RecurrentState
    dt_limit: tuple[float, float]  # the time step is clamped to these


@dataclass(frozen=True)
class SequenceOp(Op):
    """Reads all of a sequence's rows and keeps nothing, so they must all be in one step."""


@dataclass(frozen=True)
class EncoderAttention(SequenceOp):
    """Attention with no KV cache, over queries, keys and values. Bidirectional by default.

    With `buckets`, a fourth input is a relative position bias, [head][bucket]. The middle of
    `buckets` is for a query's own position, and its ends are also for all that lie beyond them.
    """

    head_size: int
    scale: float
    window: tuple[int | None, int | None] = (None, None)  # positions seen before and after its own
    buckets: tuple[int, ...] = ()


@dataclass(frozen=True)
class WindowAttention(EncoderAttention):
    """Within each of a tile's windows, which are runs of its rows."""


@dataclass(frozen=True)
class TileInput(SequenceOp):
    """One of the arrays that a vision tower is given, with a row for each patch."""

    name: str


@dataclass(frozen=True)
class MergePatches(SequenceOp):
    """Makes one row of each `count` in a run. Every later op, but for these, has that few rows.

    "concat" is a pixel shuffle, "interleave" the same with channels outermost, and "mean" pools.
    """

    count: int
    mode: MergeMode


@dataclass(frozen=True)
class Pool(SequenceOp):
    """Reduces a sequence's rows to one, at the first of them. The other rows are undefined."""

    mode: PoolingMode


@dataclass(frozen=True)
class AllGather(Op):
    """Concatenates every rank's columns. A row is `slots` vectors, each split into `widths`."""

    widths: tuple[int, ...]
    slots: int


@dataclass(frozen=True)
class Concat(Op):
    """Concatenates its inputs, times `factor`. With one input it only scales."""

    factor: float = 1.0


@dataclass(frozen=True)
class ScatterLogits(Op):
    """Maps the logits of a draft head's reduced vocabulary to the target model's token ids."""

    ids: tuple[int, ...]


@dataclass(frozen=True)
class Keep(Op):
    """Saves a hidden state for a draft head, in a cache of one vector per position. No output."""

    store: str
    every_row: bool  # False: only the rows that are sampled from


@dataclass(frozen=True)
class Recall(Op):
    """The hidden state that `Keep` saved `lag` positions before this one."""

    store: str
    lag: int
