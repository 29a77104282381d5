"""A traced model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import Literal

from warmline.program.ops import (
    Attention,
    Embed,
    EncoderAttention,
    Keep,
    Linear,
    Module,
    Op,
    SequenceOp,
    State,
    Stateful,
    Tensor,
    Value,
)

# What the last op gives: logits, to sample from at any row; a pooled vector, at the first or the
# last row of a sequence; or hidden states, at every row.
Output = Literal["logits", "first_row", "last_row", "every_row"]


@dataclass(frozen=True)
class Program:
    ops: tuple[Op, ...]  # the last gives the result
    context_length: int
    layer_inputs: tuple[Value, ...] = ()  # the residual stream before each layer, and at the end
    output: Output = "logits"

    @property
    def head(self) -> Linear:
        return next(op for op in reversed(self.ops) if isinstance(op, Linear))

    @property
    def hidden(self) -> Value:
        """The final hidden state: the LM head's input."""
        return self.head.inputs[0]

    @property
    def result(self) -> Value:
        return self.ops[-1].output

    @property
    def logits(self) -> Value:
        assert self.output == "logits"
        return self.result

    @property
    def vocabulary(self) -> int:
        if self.output == "logits":
            return self.result.width
        tables = (op for op in self.ops if isinstance(op, Embed) and op.by == "token")
        return min((op.weight.shape[0] for op in tables), default=0)

    @property
    def needs_whole_sequences(self) -> bool:
        """If so it has no cache, and a sequence is computed in one step."""
        return any(isinstance(op, SequenceOp) for op in self.ops)

    @property
    def modules(self) -> list[Module]:
        return [op for op in self.ops if isinstance(op, Module)]

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for op in self.modules for tensor in (*op.weights, *op.biases)]

    @property
    def position_tables(self) -> list[Tensor]:
        return [op.weight for op in self.ops if isinstance(op, Embed) and op.by == "position"]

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

    def without_head(self) -> "Program":
        """The same, up to its final hidden states."""
        end = [op.output.source for op in self.ops].index(self.hidden.source) + 1
        return replace(self, ops=self.ops[:end], output="every_row")

    def without_cache(self, is_causal: bool) -> "Program":
        """The same, with encoder attention. It stays as it is if any layer has no such form."""

        def uncached(op: Op) -> Op:
            if not isinstance(op, Attention) or len(op.inputs) != 3 or op.soft_cap:
                return op
            radius = op.window and op.window - 1
            window = (radius, 0 if is_causal else radius)
            return EncoderAttention(op.inputs, op.output, op.state.head_size, op.scale, window)

        converted = replace(self, ops=tuple(map(uncached, self.ops)))
        return self if converted.states else converted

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
