"""What a model function calls. Each call records an op and returns its symbolic result."""

from collections.abc import Sequence

from warmline.program import ops
from warmline.program.ops import Tensor, Value


class Tracer:
    def __init__(self) -> None:
        self._ops: list[ops.Op] = []
        self._attention_layers = 0

    def program(self, context_length: int) -> ops.Program:
        return ops.Program(tuple(self._ops), context_length)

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

    def rms_norm(self, x: Value, name: str, epsilon: float) -> Value:
        weight = Tensor(f"{name}.weight", (x.width,))
        return self._record(ops.Norm((x,), self._next(x.width), name, weight, None, False, epsilon))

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

    def attention(self, q: Value, k: Value, v: Value, head_size: int, scale: float) -> Value:
        state = ops.PagedState(k.width // head_size, head_size)
        layer, self._attention_layers = self._attention_layers, self._attention_layers + 1
        return self._record(ops.Attention((q, k, v), self._next(q.width), layer, state, scale))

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
