"""The ops that models are traced into. Values are float32, one row a token."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import Literal

ActivationKind = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True)
class Value:
    """Some columns of an op's output."""

    source: int
    width: int
    offset: int = 0


@dataclass(frozen=True)
class Tensor:
    """A weight that the checkpoint must hold. A matrix's shape is (outputs, inputs)."""

    name: str
    shape: tuple[int, ...]
    transposed: bool = False  # stored as (inputs, outputs)
    tied_to: str | None = None  # stands in when the checkpoint leaves this one out
    fill: float | None = None  # makes it a constant, which no checkpoint holds


@dataclass(frozen=True)
class PagedState:
    """What an attention layer remembers: keys and values for every position."""

    heads: int
    head_size: int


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


@dataclass(frozen=True)
class Embed(Module):
    by_position: bool


@dataclass(frozen=True)
class Linear(Module):
    pass


@dataclass(frozen=True)
class Norm(Module):
    centre: bool  # a layer norm, as opposed to an RMS norm
    epsilon: float


@dataclass(frozen=True)
class Angles(Op):
    """The cosines, then the sines, of the position times each frequency, all times `factor`."""

    frequencies: tuple[float, ...]
    factor: float


@dataclass(frozen=True)
class Rope(Op):
    """Turns each head of the first input by the angles in the second."""


@dataclass(frozen=True)
class Add(Op):
    pass


@dataclass(frozen=True)
class Activate(Op):
    """The activation of the first input, times the second if there is one."""

    kind: ActivationKind


@dataclass(frozen=True)
class Attention(Op):
    """Causal, over queries, keys and values."""

    layer: int  # an index into the program's states
    state: PagedState
    scale: float
    lag: int = 0  # positions at the start that never have a row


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


@dataclass(frozen=True)
class Program:
    ops: tuple[Op, ...]  # the last gives the logits
    context_length: int
    layer_inputs: tuple[Value, ...] = ()  # the last is the final norm's

    @property
    def hidden(self) -> Value:
        """What the head reads."""
        return self.ops[-1].inputs[0]

    def keeping(self, stores: Mapping[str, Value]) -> "Program":
        """The same, but it also keeps these values."""
        ops: list[Op] = []
        sources = count(len(self.ops))
        for op in self.ops:
            ops.append(op)
            for store in (store for store, value in stores.items() if value == op.output):
                ops.append(Keep((op.output,), Value(next(sources), 0), store, every_row=True))
        return replace(self, ops=tuple(ops))

    @property
    def stores(self) -> dict[str, int]:
        """The width of each that it writes."""
        return {op.store: op.inputs[0].width for op in self.ops if isinstance(op, Keep)}

    @property
    def logits(self) -> Value:
        return self.ops[-1].output

    @property
    def modules(self) -> list[Module]:
        return [op for op in self.ops if isinstance(op, Module)]

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for op in self.modules for tensor in (op.weight, op.bias) if tensor]

    @property
    def position_tables(self) -> list[Tensor]:
        return [op.weight for op in self.ops if isinstance(op, Embed) and op.by_position]

    @property
    def states(self) -> list[PagedState]:
        return [op.state for op in self.ops if isinstance(op, Attention)]
