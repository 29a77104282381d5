"""Binds scheduled ops to native kernels and memory, fusing neighbours into one stage."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from warmline.backends.arena import Array
from warmline.backends.native import _native
from warmline.backends.native._native import RowOp, Stage
from warmline.backends.native.expert_fusion import ExpertMlps
from warmline.backends.native.formats import PackedWeights
from warmline.backends.native.schedule import Buffers, Quantize, Select
from warmline.program import ops

ANY_ROWS = 2**31 - 1


@dataclass(frozen=True)
class Lowering:
    weights: PackedWeights
    buffers: Buffers
    caches: Mapping[int | str, Array]  # by layer or store, a row a block
    cache_format: _native.CacheFormat
    selected_from: Buffers | None = None

    def stages(self, scheduled: Sequence[ops.Op]) -> list[Stage]:
        self.bind_vectors(scheduled)
        return [self._stage(run) for run in fused(scheduled)]

    def bind_vectors(self, scheduled: Sequence[ops.Op]) -> None:
        for op in scheduled:
            if isinstance(op, ops.Vector):
                rows = np.broadcast_to(self.weights.of(op).weight(op), (ANY_ROWS, op.output.width))
                self.buffers.by_source[op.output.source] = rows

    def _stage(self, run: list[ops.Op]) -> Stage:
        x, y = [self.buffers[value] for value in run[0].inputs], self.buffers[run[0].output]
        match op := run[0]:
            case ops.Attention():
                sinks, cap = x.pop() if op.has_sinks else None, op.soft_cap or 0
                k, v = x[1:] or (None, None)
                size, window, cache = op.state.head_size, op.window or ANY_ROWS, self._state(op)
                return Stage.attention(
                    x[0],
                    k,
                    v,
                    size,
                    op.scale,
                    window,
                    op.lag,
                    cache,
                    self.cache_format,
                    y,
                    cap,
                    sinks,
                    isinstance(op, ops.ImageAttention),
                )
            case ops.CausalConv1d():
                bias = x[2] if x[2:] else None
                return Stage.convolve(x[0], x[1], bias, op.state.head_size, self._state(op), y)
            case ops.LatentAttention():
                q, q_rope, latent, k_rope = x
                cache, format = self._state(op), self.cache_format
                return Stage.latent_attention(
                    q, q_rope, latent, k_rope, op.scale, op.lag, cache, format, y
                )
            case ops.Mamba2():
                v, dt, a_log, dt_bias, skip, b, c = x
                size, state = op.state.key_size, self._state(op)
                return Stage.mamba2(v, dt, a_log, dt_bias, skip, b, c, size, *op.dt_limit, state, y)
            case ops.DeltaRule():
                q, k, v, decays, rates, logs, shifts = x
                return Stage.delta_rule(
                    q, k, v, decays, rates, logs, shifts, op.state.key_size, self._state(op), y
                )
            case ops.EncoderAttention():
                before, after = (ANY_ROWS if side is None else side for side in op.window)
                shape = (op.head_size, op.scale, before, after)
                bias, buckets = x[3] if op.buckets else None, list(op.buckets)
                return Stage.encoder_attention(
                    x[0], x[1], x[2], *shape, bias, buckets, self.cache_format, y
                )
            case ops.Pool():
                return Stage.pool(_native.PoolingMode[op.mode], x[0], y)
            case ops.AllGather():
                return Stage.gather(x[0], list(op.widths), op.slots, y)
            case ops.Linear():
                return Stage.linears([self._linear(op) for op in run if isinstance(op, ops.Linear)])
            case ops.Experts():
                return Stage.experts(
                    x[1],
                    [
                        self._experts(op, self.buffers[op.output])
                        for op in run
                        if isinstance(op, ops.Experts)
                    ],
                )
            case ExpertMlps():
                return self._expert_mlps(op, x[1], y)
        return Stage.rows([self._row_op(op) for op in run])

    def _state(self, op: ops.Stateful) -> _native.State:
        return _native.State(self.caches[op.layer], op.state.group)

    def _linear(self, op: ops.Linear) -> _native.Linear:
        (matrix,), x, y = (
            self.weights.of(op).matrices(op),
            self.buffers[op.inputs[0]],
            self.buffers[op.output],
        )
        return _native.Linear(self._index(op), matrix, x, self._quantized(op), y)

    def _experts(self, op: ops.Experts, y: Array | None = None) -> _native.Experts:
        x, matrices = self.buffers[op.inputs[0]], self.weights.matrices(op)
        return _native.Experts(self._index(op), matrices, x, self._quantized(op), y)

    def _expert_mlps(self, op: ExpertMlps, route: Array, y: Array) -> Stage:
        weights, activation = self.weights, op.activation
        bound = activation.bound if isinstance(activation, ops.ClampedSwiglu) else 0
        return Stage.expert_mlps(
            route,
            [*map(self._experts, op.projections)],
            _native.Glu(_native.Activation[activation.kind], activation.limit, bound),
            _native.Experts(self._index(op.down), weights.matrices(op.down), None, None, y),
            None if weights.scales(op.down) is None else weights.smoothing(op.down),
            weights.orders(op.down),
        )

    def _quantized(self, op: ops.Module) -> Array | None:
        is_quantized = op.name in self.weights.of(op).layout.input_formats
        return self.buffers[op.inputs[-1]].view(np.uint8) if is_quantized else None

    def _index(self, module: ops.Module) -> int:
        """That adapters know it by. A copy of the target's module, in another dtype, shares it."""
        weights, target = self.weights.of(module), self.weights.fallback
        if target and target.layout.checkpoint is weights.layout.checkpoint:
            weights = target if module.name in target.layout.index_of else weights
        return weights.layout.index_of[module.name]

    def _row_op(self, op: ops.Op) -> RowOp:
        x, y = [self.buffers[value] for value in op.inputs], self.buffers[op.output]
        second = x[1] if x[1:] else None
        match op:
            case ops.Embed():
                weights = self.weights.of(op)
                smoothing = None if weights.scales(op) is None else weights.smoothing(op)
                return RowOp.embed(
                    self._index(op), weights.matrices(op)[0], smoothing, _native.EmbedBy[op.by], y
                )
            case ops.RopeTable():
                axes = list(op.axes) if isinstance(op, ops.MultimodalRopeTable) else []
                return RowOp.angles(np.array(op.frequencies, np.float32), op.factor, y, axes)
            case ops.ImageEmbedding():
                return RowOp.image_embedding(x[0], op.column, op.is_added, y)
            case ops.Clamp():
                return RowOp.clamp(x[0], x[1], x[2], y)
            case ops.Rope():
                return RowOp.rope(x[0], x[1], op.head_size, op.interleaved, y)
            case ops.Add():
                return RowOp.add(x[0], x[1], y)
            case ops.Norm():
                weight, bias = self.weights.of(op).weight(op), self.weights.of(op).bias(op)
                return RowOp.norm(self._index(op), x[0], weight, bias, op.centre, op.epsilon, y)
            case ops.AttentionTemperature():
                return RowOp.attention_temperature(op.beta, op.period, y)
            case ops.ClampedSwiglu():
                return RowOp.clamped_swiglu(x[0], x[1], op.limit, op.bound, y)
            case ops.Activate():
                return RowOp.activate(_native.Activation[op.kind], x[0], second, op.limit, y)
            case ops.StridedSlice():
                return RowOp.pick(x[0], op.period, op.offset, y)
            case ops.Route():
                bias = x.pop(1) if op.has_correction_bias else None
                return RowOp.route(x[0], _routing(op.routing), bias, x[1] if x[1:] else None, y)
            case ops.CombineExperts():
                return RowOp.mix(x[0], x[1], y)
            case ops.Concat():
                return RowOp.join(x, op.factor, y)
            case ops.ScatterLogits():
                return RowOp.spread(x[0], list(op.ids), y)
            case ops.Keep():
                return RowOp.keep(x[0], self.caches[op.store])
            case ops.Recall():
                return RowOp.recall(self.caches[op.store], op.lag, y)
            case Quantize() if group := op.format.group:
                orders, inputs = (
                    self.weights.of(op.reader).orders(op.reader),
                    op.reader.weight.shape[1],
                )
                return RowOp.quantize_blocks(x[0], inputs, group, orders, second, y.view(np.uint8))
            case Quantize():
                factors = self.weights.of(op.reader).smoothing(op.reader)
                return RowOp.quantize(x[0], factors, second, y.view(np.uint8))
            case Select() if self.selected_from:
                return RowOp.select(self.selected_from[op.output], y)
        raise NotImplementedError(f"no native kernel for {type(op).__name__}")


def _routing(routing: ops.Routing) -> _native.Routing:
    weighting = (routing.scoring == "sigmoid", routing.normalize, routing.epsilon, routing.scale)
    return _native.Routing(*weighting, routing.groups, routing.top_groups, routing.group_top_k)


def fused(scheduled: Sequence[ops.Op]) -> list[list[ops.Op]]:
    """The ops of each stage."""
    working = [op for op in scheduled if not isinstance(op, ops.Vector)]
    return [list(run) for _, run in groupby(working, _fusion_key)]


def _fusion_key(op: ops.Op) -> Hashable:
    """Equal for neighbours that need no barrier between them."""
    if isinstance(op, ops.Stateful | ops.SequenceOp | ops.AllGather | ExpertMlps):
        return op.output
    # A linear's quantised input may be reused as the next op's output, so it is part of the key.
    return frozenset(op.inputs) if isinstance(op, ops.Linear | ops.Experts) else "rows"
