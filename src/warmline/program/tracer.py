"""What a model function calls. Each call records an op and returns its symbolic result."""

from collections.abc import Sequence
from dataclasses import replace

from warmline.program import ops
from warmline.program.ops import Tensor, Value


class Tracer:
    def __init__(self) -> None:
        self._ops: list[ops.Op] = []
        self._attention_layers = 0
        self._layer_inputs: list[Value] = []

    def program(self, context_length: int) -> ops.Program:
        return ops.Program(tuple(self._ops), context_length, tuple(self._layer_inputs))

    def begin_layer(self, x: Value) -> None:
        self._layer_inputs.append(x)

    def borrow(self, module: ops.Module, *inputs: Value) -> Value:
        """Applies a module of another program."""
        return self._record(replace(module, inputs=inputs, output=self._next(module.output.width)))

    def embed(
        self,
        name: str,
        rows: int,
        width: int,
        *,
        by_position: bool = False,
        tied_to: str | None = None,
    ) -> Value:
        table = Tensor(f"{name}.weight", (rows, width), tied_to=tied_to and f"{tied_to}.weight")
        return self._record(ops.Embed((), self._next(width), name, table, None, by_position))

    def linear(
        self,
        x: Value,
        name: str,
        width: int,
        *,
        bias: bool = False,
        transposed: bool = False,
        tied_to: str | None = None,
    ) -> Value:
        shape = (width, x.width)
        weight = Tensor(f"{name}.weight", shape, transposed, tied_to and f"{tied_to}.weight")
        offsets = Tensor(f"{name}.bias", (width,)) if bias else None
        return self._record(ops.Linear((x,), self._next(width), name, weight, offsets))

    def rms_norm(
        self, x: Value, name: str, epsilon: float, *, bias: bool = False, fill: float | None = None
    ) -> Value:
        weight = Tensor(f"{name}.weight", (x.width,), fill=fill)
        offsets = Tensor(f"{name}.bias", (x.width,)) if bias else None
        return self._record(
            ops.Norm((x,), self._next(x.width), name, weight, offsets, False, epsilon)
        )

    def layer_norm(self, x: Value, name: str, epsilon: float) -> Value:
        weight, bias = Tensor(f"{name}.weight", (x.width,)), Tensor(f"{name}.bias", (x.width,))
        return self._record(ops.Norm((x,), self._next(x.width), name, weight, bias, True, epsilon))

    def angles(self, frequencies: Sequence[float], factor: float) -> Value:
        output = self._next(2 * len(frequencies))
        return self._record(ops.Angles((), output, tuple(frequencies), factor))

    def rope(self, x: Value, angles: Value) -> Value:
        return self._record(ops.Rope((x, angles), self._next(x.width)))

    def add(self, a: Value, b: Value) -> Value:
        return self._record(ops.Add((a, b), self._next(a.width)))

    def activate(self, x: Value, kind: ops.ActivationKind, times: Value | None = None) -> Value:
        return self._record(ops.Activate((x, times) if times else (x,), self._next(x.width), kind))

    def attention(
        self, q: Value, k: Value, v: Value, head_size: int, scale: float, lag: int = 0
    ) -> Value:
        state = ops.PagedState(k.width // head_size, head_size)
        layer, self._attention_layers = self._attention_layers, self._attention_layers + 1
        return self._record(ops.Attention((q, k, v), self._next(q.width), layer, state, scale, lag))

    def join(self, *parts: Value, factor: float = 1) -> Value:
        return self._record(ops.Join(parts, self._next(sum(x.width for x in parts)), factor))

    def spread(self, logits: Value, ids: Sequence[int], vocabulary: int) -> Value:
        return self._record(ops.Spread((logits,), self._next(vocabulary), tuple(ids)))

    def keep(self, x: Value, store: str) -> None:
        self._record(ops.Keep((x,), self._next(0), store, every_row=False))

    def recall(self, store: str, width: int, lag: int) -> Value:
        return self._record(ops.Recall((), self._next(width), store, lag))

    def split(self, x: Value, *widths: int) -> list[Value]:
        return [
            Value(x.source, width, x.offset + sum(widths[:index]))
            for index, width in enumerate(widths)
        ]

    def _next(self, width: int) -> Value:
        return Value(len(self._ops), width)

    def _record(self, op: ops.Op) -> Value:
        self._ops.append(op)
        return op.output
