"""The ops that models are traced into. Values are float32, one row a token."""

from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Literal, NamedTuple

ActivationKind = Literal["none", "sigmoid", "tanh", "silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True)
class Value:
    """Some columns of an op's output."""

    source: int
    width: int
    offset: int = 0


class Part(NamedTuple):
    """The rows of a tensor that one rank holds, one run after another."""

    runs: tuple[range, ...]
    of: int  # rows in the whole


@dataclass(frozen=True)
class Tensor:
    """A weight that the checkpoint must hold. A matrix's shape is (outputs, inputs)."""

    name: str
    shape: tuple[int, ...]
    transposed: bool = False  # stored as (inputs, outputs)
    tied_to: str | None = None  # stands in when the checkpoint leaves this one out
    fill: float | None = None  # makes it a constant, which no checkpoint holds
    plus: float = 0  # added to what is stored
    part: Part | None = None

    @property
    def whole(self) -> "Tensor":
        shape = (self.part.of, *self.shape[1:]) if self.part else self.shape
        return replace(self, shape=shape, part=None)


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
    first_head: int = field(default=0, kw_only=True)  # of the whole layer's, on this rank

    @property
    def group(self) -> CacheGroup:
        return CacheGroup.RECURRENT


@dataclass(frozen=True)
class PagedState(State):
    """A key and a value for each position."""

    @property
    def group(self) -> CacheGroup:
        return CacheGroup.WINDOW if self.window else CacheGroup.FULL


@dataclass(frozen=True)
class RecentState(State):
    """The input at each position."""


@dataclass(frozen=True)
class RecurrentState(State):
    """A matrix for each head, from keys to values, into which earlier positions are folded."""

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
    def channels(self) -> int:
        """Of its output, or of the part that a norm repeats over."""
        return self.weight.shape[0] if isinstance(self, Norm) else self.output.width


@dataclass(frozen=True)
class Embed(Module):
    by_position: bool


@dataclass(frozen=True)
class Linear(Module):
    pass


@dataclass(frozen=True)
class Experts(Module):
    """A linear for each of a row's chosen experts, which the second input names.

    Their outputs lie side by side. So do their inputs, unless they share one.
    """

    count: int  # `weight` is the first one's

    @property
    def weights(self) -> list[Tensor]:
        head, _, tail = self.weight.name.rpartition(".0.")
        return [replace(self.weight, name=f"{head}.{i}.{tail}") for i in range(self.count)]

    @property
    def slots(self) -> int:
        return self.inputs[1].width // 2

    @property
    def shares_input(self) -> bool:
        return self.inputs[0].width == self.weight.shape[1]


@dataclass(frozen=True)
class Vector(Module):
    """A weight, flattened, as the value of every row."""


@dataclass(frozen=True)
class Norm(Module):
    """Of each part of the input that is as wide as the weight."""

    centre: bool  # a layer norm, as opposed to an RMS norm
    epsilon: float


@dataclass(frozen=True)
class Angles(Op):
    """The cosines, then the sines, of the position times each frequency, all times `factor`."""

    frequencies: tuple[float, ...]
    factor: float


@dataclass(frozen=True)
class Rope(Op):
    """Turns the start of each head of the first input by the angles in the second."""

    head_size: int


@dataclass(frozen=True)
class Add(Op):
    pass


@dataclass(frozen=True)
class Activate(Op):
    """The activation of the first input, times the second, which may be absent or one number."""

    kind: ActivationKind
    limit: float = 1.0  # divides the input, and multiplies the output


@dataclass(frozen=True)
class Pick(Op):
    """The same columns of each `period`, from `offset` on."""

    period: int
    offset: int


@dataclass(frozen=True)
class Route(Op):
    """The likeliest experts' numbers, then their probabilities, times any second input."""

    sums_to_one: bool


@dataclass(frozen=True)
class Mix(Op):
    """The sum of the chosen experts' outputs, weighted by the route in the second input."""


@dataclass(frozen=True)
class Stateful(Op):
    layer: int  # names its state
    state: State


@dataclass(frozen=True)
class Attention(Stateful):
    """Causal, over queries, keys and values; or over queries alone, and another's state."""

    scale: float
    window: int | None = None  # positions that a query sees, its own among them
    lag: int = 0  # positions at the start that never have a row


@dataclass(frozen=True)
class Convolve(Stateful):
    """Causal, for each channel. The second input has each channel's taps, the present last."""


@dataclass(frozen=True)
class DeltaRule(Stateful):
    """Gated, over queries, keys, values, decays, rates, and the decays' logs and shifts."""

    state: RecurrentState


@dataclass(frozen=True)
class Gather(Op):
    """Every rank's input, side by side. A row is `slots` vectors, each cut into `widths`."""

    widths: tuple[int, ...]
    slots: int


@dataclass(frozen=True)
class Join(Op):
    """The inputs side by side, times `factor`."""

    factor: float = 1.0


@dataclass(frozen=True)
class Spread(Op):
    """Logits over some of the vocabulary become logits over all of it."""

    ids: tuple[int, ...]


@dataclass(frozen=True)
class Keep(Op):
    """Writes its input to a store, which has a vector for each position. Its output is empty."""

    store: str
    every_row: bool  # or only those that give logits


@dataclass(frozen=True)
class Recall(Op):
    """What a store holds for the position `lag` before this one."""

    store: str
    lag: int
