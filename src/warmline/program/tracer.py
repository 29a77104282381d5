"""What a model function calls. Each call records an op and returns its symbolic result."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from warmline.program import ops
from warmline.program.ops import Tensor, Value
from warmline.program.program import Output, Program


class Tracer:
    def __init__(self, start: Program | None = None) -> None:
        """It may go on from the end of a program, with ops that keep no state."""
        self._ops: list[ops.Op] = list(start.ops) if start else []
        self._layers = count()
        self._layer_inputs: list[Value] = []

    def program(self, context_length: int, output: Output = "logits") -> Program:
        return Program(tuple(self._ops), context_length, tuple(self._layer_inputs), output)

    def begin_layer(self, x: Value) -> None:
        self._layer_inputs.append(x)

    def borrow(self, module: ops.Module, *inputs: Value) -> Value:
        """Applies a module of another program, as a draft head uses the target's LM head."""
        return self._record(replace(module, inputs=inputs, output=self._next(module.output.width)))

    def embed(
        self,
        name: str,
        rows: int,
        width: int,
        *,
        by: ops.EmbedBy = "token",
        first_row: int = 0,
        tied_to: str | None = None,
    ) -> Value:
        table = Tensor(f"{name}.weight", (rows, width), tied_to=tied_to and f"{tied_to}.weight")
        if first_row:  # the stored table has that many more, which are never read
            stored = first_row + rows
            table = replace(table, part=ops.Part((range(first_row, stored),), stored))
        return self._record(ops.Embed((), self._next(width), name, table, None, by))

    def linear(
        self,
        x: Value,
        name: str,
        width: int,
        *,
        bias: bool = False,
        transposed: bool = False,
        tied_to: str | None = None,
        fused_in: ops.FusedIn | None = None,
    ) -> Value:
        shape, twin = (width, x.width), tied_to and f"{tied_to}.weight"
        weight = Tensor(f"{name}.weight", shape, transposed, twin, fused_in=fused_in)
        offsets = Tensor(f"{name}.bias", (width,)) if bias else None
        return self._record(ops.Linear((x,), self._next(width), name, weight, offsets))

    def route(
        self,
        logits: Value,
        routing: ops.Routing,
        correction_bias: Value | None = None,
        expert_scales: Value | None = None,
    ) -> Value:
        inputs = tuple(x for x in (logits, correction_bias, expert_scales) if x)
        output = self._next(2 * routing.top_k)
        return self._record(ops.Route(inputs, output, routing, correction_bias is not None))

    def experts(
        self, x: Value, route: Value, name: str, count: int, shape: tuple[int, int], bias: bool
    ) -> Value:
        """`name` has a * for an expert's index."""
        first = name.replace("*", "0")
        weight = Tensor(f"{first}.weight", shape)
        offsets = Tensor(f"{first}.bias", shape[:1]) if bias else None
        output = self._next(route.width // 2 * shape[0])
        return self._record(ops.Experts((x, route), output, name, weight, offsets, count))

    def route_to_all(self, name: str, count: int) -> Value:
        """A constant route that chooses each of `count` experts, in order."""
        constant = Tensor(name, (2 * count,), fill=(*range(count), *[1] * count))
        return self.concat(
            self._record(ops.Vector((), self._next(2 * count), name, constant, None))
        )

    def per_head_linear(
        self, x: Value, each_head: Value, name: str, width: int, fused_in: ops.FusedIn
    ) -> Value:
        """A batched matmul: the grouped GEMM, with heads as experts, routed by `route_to_all`."""
        heads, first = each_head.width // 2, name.replace("*", "0")
        weight = Tensor(f"{first}.weight", (width, x.width // heads), fused_in=fused_in)
        output = self._next(heads * width)
        return self._record(ops.Experts((x, each_head), output, name, weight, None, heads))

    def combine_experts(self, x: Value, route: Value) -> Value:
        return self._record(ops.CombineExperts((x, route), self._next(2 * x.width // route.width)))

    def vector(self, name: str, *shape: int, transposed: bool = False) -> Value:
        output, module = self._next(math.prod(shape)), name.removesuffix(".weight")
        return self._record(ops.Vector((), output, module, Tensor(name, shape, transposed), None))

    def rms_norm(
        self,
        x: Value,
        name: str,
        epsilon: float,
        *,
        head_size: int | None = None,
        bias: bool = False,
        fill: float | None = None,
        plus: float = 0,
    ) -> Value:
        weight = Tensor(f"{name}.weight", (head_size or x.width,), fill=fill, plus=plus)
        offsets = Tensor(f"{name}.bias", weight.shape) if bias else None
        return self._record(
            ops.Norm((x,), self._next(x.width), name, weight, offsets, False, epsilon)
        )

    def layer_norm(self, x: Value, name: str, epsilon: float, *, bias: bool = True) -> Value:
        weight = Tensor(f"{name}.weight", (x.width,))
        shift = Tensor(f"{name}.bias", (x.width,)) if bias else None
        return self._record(ops.Norm((x,), self._next(x.width), name, weight, shift, True, epsilon))

    def rope_table(self, frequencies: Sequence[float], factor: float) -> Value:
        output = self._next(2 * len(frequencies))
        return self._record(ops.RopeTable((), output, tuple(frequencies), factor))

    def rope(self, x: Value, table: Value, head_size: int, interleaved: bool = False) -> Value:
        return self._record(ops.Rope((x, table), self._next(x.width), head_size, interleaved))

    def attention_temperature(self, beta: float, period: int) -> Value:
        return self._record(ops.AttentionTemperature((), self._next(1), beta, period))

    def add(self, a: Value, b: Value) -> Value:
        return self._record(ops.Add((a, b), self._next(a.width)))

    def activate(self, x: Value, kind: ops.ActivationKind, times: Value | None = None) -> Value:
        return self._record(ops.Activate((x, times) if times else (x,), self._next(x.width), kind))

    def clamped_swiglu(self, gate: Value, up: Value, alpha: float, bound: float) -> Value:
        """Its activation is x * sigmoid(alpha * x), which is silu(alpha * x) / alpha."""
        output = self._next(gate.width)
        return self._record(ops.ClampedSwiglu((gate, up), output, "silu", 1 / alpha, bound=bound))

    def scale(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self.concat(x, factor=factor)

    def multiply(self, x: Value, times: Value) -> Value:
        return self.activate(x, "none", times)

    def soft_cap(self, x: Value, limit: float) -> Value:
        return self._record(ops.Activate((x,), self._next(x.width), "tanh", limit))

    def strided_slice(self, x: Value, period: int, offset: int, size: int) -> Value:
        return self._record(
            ops.StridedSlice((x,), self._next(x.width // period * size), period, offset)
        )

    def attention(
        self,
        q: Value,
        k: Value,
        v: Value,
        head_size: int,
        scale: float,
        window: int | None = None,
        lag: int = 0,
        *,
        soft_cap: float | None = None,
        sinks: Value | None = None,
    ) -> Value:
        state, output = ops.PagedState(k.width // head_size, head_size, window), self._next(q.width)
        inputs, layer = (q, k, v, sinks) if sinks else (q, k, v), next(self._layers)
        return self._record(
            ops.Attention(inputs, output, layer, state, scale, window, lag, soft_cap, bool(sinks))
        )

    def attention_as(self, q: Value, earlier: Value) -> Value:
        """Cross-layer KV sharing: attends over the cache of the layer whose output is `earlier`."""
        return self._record(
            replace(self._ops[earlier.source], inputs=(q,), output=self._next(q.width))
        )

    def latent_attention(
        self, q: Value, q_rope: Value, latent: Value, k_rope: Value, scale: float, lag: int = 0
    ) -> Value:
        inputs, output = (q, q_rope, latent, k_rope), self._next(q.width)
        state = ops.LatentState(1, latent.width, None, k_rope.width)
        return self._record(
            ops.LatentAttention(inputs, output, next(self._layers), state, scale, lag)
        )

    def encoder_attention(
        self,
        q: Value,
        k: Value,
        v: Value,
        head_size: int,
        *,
        scale: float | None = None,
        window: tuple[int | None, int | None] = (None, None),
        bias: Value | None = None,
        buckets: Sequence[int] = (),
    ) -> Value:
        inputs, output = (q, k, v, bias) if bias else (q, k, v), self._next(q.width)
        scale = scale or head_size**-0.5
        return self._record(
            ops.EncoderAttention(inputs, output, head_size, scale, window, tuple(buckets))
        )

    def window_attention(self, q: Value, k: Value, v: Value, head_size: int) -> Value:
        output = self._next(q.width)
        return self._record(ops.WindowAttention((q, k, v), output, head_size, head_size**-0.5))

    def tile_input(self, name: str, width: int) -> Value:
        return self._record(ops.TileInput((), self._next(width), name))

    def merge_patches(self, x: Value, count: int, mode: ops.MergeMode = "concat") -> Value:
        output = self._next(x.width * (1 if mode == "mean" else count))
        return self._record(ops.MergePatches((x,), output, count, mode))

    def clamp(self, x: Value, low: Value, high: Value) -> Value:
        return self._record(ops.Clamp((x, low, high), self._next(x.width)))

    def pool(self, x: Value, mode: ops.PoolingMode) -> Value:
        return self._record(ops.Pool((x,), self._next(x.width), mode))

    def causal_conv1d(
        self, x: Value, weights: Value, head_size: int, bias: Value | None = None
    ) -> Value:
        state = ops.ConvState(x.width // head_size, head_size, weights.width // x.width)
        inputs = (x, weights, bias) if bias else (x, weights)
        return self._record(
            ops.CausalConv1d(inputs, self._next(x.width), next(self._layers), state)
        )

    def delta_rule(
        self, q: Value, k: Value, v: Value, gates: Sequence[Value], key_size: int
    ) -> Value:
        heads = gates[0].width
        state = ops.RecurrentState(heads, v.width // heads, 1, key_size)
        return self._record(
            ops.DeltaRule((q, k, v, *gates), self._next(v.width), next(self._layers), state)
        )

    def mamba2(
        self,
        x: Value,
        gates: Sequence[Value],
        b: Value,
        c: Value,
        state_size: int,
        dt_limit: tuple[float, float],
    ) -> Value:
        """`gates` are dt, A_log, dt_bias and D."""
        heads, output = gates[0].width, self._next(x.width)
        state = ops.RecurrentState(heads, x.width // heads, 1, state_size)
        return self._record(
            ops.Mamba2((x, *gates, b, c), output, next(self._layers), state, dt_limit)
        )

    def concat(self, *parts: Value, factor: float = 1) -> Value:
        return self._record(ops.Concat(parts, self._next(sum(x.width for x in parts)), factor))

    def scatter_logits(self, logits: Value, ids: Sequence[int], vocabulary: int) -> Value:
        return self._record(ops.ScatterLogits((logits,), self._next(vocabulary), tuple(ids)))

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
