"""Binds scheduled ops to native kernels and memory, fusing neighbours into one stage."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from warmline.backends.native import _native
from warmline.backends.native._native import RowOp, Stage
from warmline.backends.native.arena import Array
from warmline.backends.native.formats import PackedWeights
from warmline.backends.native.schedule import Buffers, Quantize, Select
from warmline.program import ops


@dataclass(frozen=True)
class Lowering:
    weights: PackedWeights
    buffers: Buffers
    caches: Mapping[int | str, Array]  # by layer or store, a row a block
    is_float32_cache: bool
    selected_from: Buffers | None = None

    def stages(self, scheduled: Iterable[ops.Op]) -> list[Stage]:
        return [self._stage(list(run)) for _, run in groupby(scheduled, _fusion_key)]

    def _stage(self, run: list[ops.Op]) -> Stage:
        match run[0]:
            case ops.Attention() as op:
                q, k, v = (self.buffers[value] for value in op.inputs)
                cache, y = self.caches[op.layer], self.buffers[op.output]
                head_size = op.state.head_size
                return Stage.attention(
                    q, k, v, head_size, op.scale, op.lag, cache, self.is_float32_cache, y
                )
            case ops.Linear():
                return Stage.linears([self._linear(op) for op in run if isinstance(op, ops.Linear)])
        return Stage.rows([self._row_op(op) for op in run])

    def _linear(self, op: ops.Linear) -> _native.Linear:
        x, *rest = (self.buffers[value] for value in op.inputs)
        quantized = rest[0].view(np.uint8) if rest else None
        matrix, y = self.weights.of(op).matrix(op), self.buffers[op.output]
        return _native.Linear(self._index(op), matrix, x, quantized, y)

    def _index(self, module: ops.Module) -> int:
        return self.weights.of(module).layout.index_of[module.name]

    def _row_op(self, op: ops.Op) -> RowOp:
        x, y = [self.buffers[value] for value in op.inputs], self.buffers[op.output]
        match op:
            case ops.Embed():
                table = self.weights.of(op).matrix(op)
                return RowOp.embed(self._index(op), table, op.by_position, y)
            case ops.Angles():
                return RowOp.angles(np.array(op.frequencies, np.float32), op.factor, y)
            case ops.Rope():
                return RowOp.rope(x[0], x[1], y)
            case ops.Add():
                return RowOp.add(x[0], x[1], y)
            case ops.Norm():
                weight, bias = self.weights.weight(op), self.weights.bias(op)
                return RowOp.norm(self._index(op), x[0], weight, bias, op.centre, op.epsilon, y)
            case ops.Activate():
                return RowOp.activate(_native.Activation[op.kind], x[0], x[1] if x[1:] else None, y)
            case ops.Join():
                return RowOp.join(x, op.factor, y)
            case ops.Spread():
                return RowOp.spread(x[0], list(op.ids), y)
            case ops.Keep():
                return RowOp.keep(x[0], self.caches[op.store])
            case ops.Recall():
                return RowOp.recall(self.caches[op.store], op.lag, y)
            case Quantize():
                factors = self.weights.of(op.reader).balance(op.reader)
                return RowOp.quantize(x[0], factors, y.view(np.uint8))
            case Select() if self.selected_from:
                return RowOp.select(self.selected_from[op.output], y)
        raise NotImplementedError(f"no native kernel for {type(op).__name__}")


def _fusion_key(op: ops.Op) -> Hashable:
    """Equal for neighbours that need no barrier between them."""
    if isinstance(op, ops.Attention):
        return op.layer
    # A linear's quantised input may be reused as the next op's output, so it is part of the key.
    return op.inputs if isinstance(op, ops.Linear) else "rows"
