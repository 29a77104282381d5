"""A traced model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import count

from warmline.program.ops import (
    Attention,
    Embed,
    Keep,
    Linear,
    Module,
    Op,
    State,
    Stateful,
    Tensor,
    Value,
)


@dataclass(frozen=True)
class Program:
    ops: tuple[Op, ...]  # the last gives the logits
    context_length: int
    layer_inputs: tuple[Value, ...] = ()  # the residual stream before each layer, and at the end

    @property
    def head(self) -> Linear:
        return next(op for op in reversed(self.ops) if isinstance(op, Linear))

    @property
    def hidden(self) -> Value:
        """The final hidden state: the LM head's input."""
        return self.head.inputs[0]

    @property
    def logits(self) -> Value:
        return self.ops[-1].output

    @property
    def modules(self) -> list[Module]:
        return [op for op in self.ops if isinstance(op, Module)]

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for op in self.modules for tensor in (*op.weights, *op.biases)]

    @property
    def position_tables(self) -> list[Tensor]:
        return [op.weight for op in self.ops if isinstance(op, Embed) and op.by_position]

    @property
    def states(self) -> dict[int, State]:
        return {op.layer: op.state for op in self.ops if isinstance(op, Stateful)}

    @property
    def stores(self) -> dict[str, int]:
        """The width of each hidden state that it saves for a draft head, by name."""
        return {op.store: op.inputs[0].width for op in self.ops if isinstance(op, Keep)}

    def keeping(self, stores: Mapping[str, Value]) -> "Program":
        """The same program, which also saves these hidden states for a draft head."""
        ops: list[Op] = []
        sources = count(len(self.ops))
        for op in self.ops:
            ops.append(op)
            for store in (store for store, value in stores.items() if value == op.output):
                ops.append(Keep((op.output,), Value(next(sources), 0), store, every_row=True))
        return replace(self, ops=tuple(ops))

    def with_full_kv_cache(self) -> "Program":
        """The same, but its sliding-window layers cache every position."""

        def in_full_group(op: Op) -> Op:
            return (
                replace(op, state=replace(op.state, window=None))
                if isinstance(op, Attention)
                else op
            )

        return replace(self, ops=tuple(map(in_full_group, self.ops)))

    def renamed(self, rename: Callable[[str], str]) -> "Program":
        def tensor(old: Tensor) -> Tensor:
            fused = old.fused_in and old.fused_in._replace(name=rename(old.fused_in.name))
            tied_to = old.tied_to and rename(old.tied_to)
            return replace(old, name=rename(old.name), tied_to=tied_to, fused_in=fused)

        def op(old: Op) -> Op:
            if not isinstance(old, Module):
                return old
            bias = old.bias and tensor(old.bias)
            return replace(old, name=rename(old.name), weight=tensor(old.weight), bias=bias)

        return replace(self, ops=tuple(map(op, self.ops)))
