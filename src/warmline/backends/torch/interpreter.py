"""Runs a program's ops. Activations are float32, and only matmuls use a narrower dtype."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional

from warmline.backends.torch.adapters import AdapterBank, DevicePatch, LoraScope
from warmline.backends.torch.batch import Rows
from warmline.backends.torch.encoder import encoder_attention, pool
from warmline.backends.torch.recurrent import causal_conv1d, delta_inputs, mamba2_inputs
from warmline.backends.torch.router import route
from warmline.backends.torch.weights import Weight
from warmline.engine.step import BLOCK_TOKENS
from warmline.program import ops
from warmline.program.ops import CacheGroup, Op, Value
from warmline.program.program import Program

_ACTIVATIONS: Mapping[str, Callable[[Tensor], Tensor]] = {
    "none": torch.Tensor.float,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}


class Interpreter:
    """`kernels` is the module kernels.py on a GPU, and reference_kernels.py on a CPU."""

    def __init__(
        self,
        program: Program,
        weights: Mapping[str, Weight],
        caches: Mapping[int | str, Tensor],
        bank: AdapterBank,
        kernels: ModuleType,
    ) -> None:
        self._weights, self._caches, self._bank, self._kernels = weights, caches, bank, kernels
        has_head, device = program.output == "logits", bank.directory.device
        cut = program.ops.index(program.head) if has_head else len(program.ops)
        self.body_output = program.hidden if has_head else program.result
        self.program, self._body, self._tail = program, program.ops[:cut], program.ops[cut:]
        # RoPE is fused into the attention that reads it: one kernel rotates and writes the cache.
        attended = {x for op in program.ops if isinstance(op, ops.Attention) for x in op.inputs}
        self._ropes = {
            op.output.source: op
            for op in program.ops
            if isinstance(op, ops.Rope) and op.output in attended and not op.interleaved
        }
        self._last_reader = {value.source: op for op in program.ops for value in self._inputs(op)}
        self._constants = {
            op.output.source: torch.tensor(
                op.ids if isinstance(op, ops.ScatterLogits) else op.frequencies, device=device
            )
            for op in program.ops
            if isinstance(op, ops.ScatterLogits | ops.RopeTable)
        }
        self._axes = {
            op.output.source: torch.tensor(op.axes, device=device)
            for op in program.ops
            if isinstance(op, ops.MultimodalRopeTable)
        }

    def hidden(self, rows: Rows, scope: LoraScope) -> Tensor:
        return _read(self.run(self._body, {}, rows, scope), self.body_output)

    def logits(self, hidden: Tensor, rows: Rows, scope: LoraScope) -> Tensor:
        values = self.run(self._tail, {self.body_output.source: hidden}, rows, scope)
        return _read(values, self.program.result)

    def _inputs(self, op: Op) -> list[Value]:
        ropes = [self._ropes[value.source] for value in op.inputs if value.source in self._ropes]
        if not ropes:
            return list(op.inputs)
        return [*(rope.inputs[0] for rope in ropes), *op.inputs[len(ropes) :], ropes[0].inputs[1]]

    def run(
        self, section: Sequence[Op], values: dict[int, Tensor], rows: Rows, scope: LoraScope
    ) -> dict[int, Tensor]:
        for op in section:
            if op.output.source in self._ropes:
                continue
            inputs = self._inputs(op)
            x = [_read(values, value) for value in inputs]
            if isinstance(op, ops.Module):
                values[op.output.source] = self._module(op, x, rows, scope)
            elif isinstance(op, ops.Stateful | ops.Keep | ops.Recall):
                values[op.output.source] = self._stateful(op, x, rows)
            else:
                values[op.output.source] = self._plain(op, x, rows)
            for source in {
                value.source for value in inputs if self._last_reader[value.source] is op
            }:
                del values[source]
        return values

    def _module(self, op: ops.Module, x: list[Tensor], rows: Rows, scope: LoraScope) -> Tensor:
        weight, kernels = self._weights[op.name], self._kernels
        match op:
            case ops.Vector():
                return weight.values.expand(len(rows.slot), -1)
            case ops.Experts():
                return self._experts(op, x[0], x[1], rows, scope)
            case ops.Norm():
                y = kernels.norm(x[0], weight.values, weight.bias, op.centre, op.epsilon)
                for patch, uses_patch in self._patches(op, rows, scope):
                    scale = weight.values if patch.scale is None else patch.scale
                    shift = weight.bias if patch.shift is None else patch.shift
                    y = torch.where(
                        uses_patch, kernels.norm(x[0], scale, shift, op.centre, op.epsilon), y
                    )
                return y
            case ops.Embed():
                types = rows.token_type.clamp(max=op.weight.shape[0] - 1)
                by = {"token": rows.token, "position": rows.position, "token_type": types}
                ids = by[op.by].long()
                stored = weight.quantized
                y = stored.decode(0, ids) if stored else weight.values[0, ids].float()
                for patch, uses_patch in self._patches(op, rows, scope):
                    found = y if patch.weight is None else patch.weight[ids].float()
                    y = torch.where(
                        uses_patch,
                        patch.finish(
                            found, None if patch.down is None else patch.down[ids].float()
                        ),
                        y,
                    )
                return y
        y = self._matmul(x[0], weight)
        for patch, uses_patch in self._patches(op, rows, scope):
            if patch.weight is not None:
                y = torch.where(uses_patch, self._matmul(x[0], Weight(patch.weight[None])), y)
        if scope != "nothing":
            kernels.add_lora(x[0], y, self._bank, op.name, rows.slot)
        return y

    def _experts(
        self, op: ops.Experts, x: Tensor, route: Tensor, rows: Rows, scope: LoraScope
    ) -> Tensor:
        weight, chosen = self._weights[op.name], route[:, : op.slots].long()
        x = x.unflatten(1, (-1, op.weight.shape[1])).expand(-1, op.slots, -1)
        if weight.quantized:
            y = self._kernels.quantized_linear(_narrowed(x), weight.quantized, chosen)
        else:
            y = self._kernels.experts(x, chosen, weight)
        y = y if weight.bias is None else y + weight.bias[chosen].flatten(1)
        if scope != "nothing":
            slot = rows.slot[:, None]
            entries = torch.where(slot < 0, slot, chosen * self._bank.slots + slot)
            by_choice = x.flatten(0, 1), y.view(chosen.numel(), -1)
            self._kernels.add_lora(*by_choice, self._bank, op.name, entries.to(slot.dtype).ravel())
        return y

    def _patches(
        self, op: ops.Module, rows: Rows, scope: LoraScope
    ) -> Iterator[tuple[DevicePatch, Tensor]]:
        for slot in self._bank.in_step if scope == "more" else ():
            if patch := self._bank.patches[slot].get(op.name):
                yield patch, (rows.slot == slot)[:, None]

    def _matmul(self, x: Tensor, weight: Weight) -> Tensor:
        dtype = weight.values.dtype
        if weight.quantized:
            y = self._kernels.quantized_linear(_narrowed(x), weight.quantized)
        elif weight.scales is not None:
            y = self._kernels.int8_linear(_narrowed(x), weight)
        elif dtype == torch.float16:  # scale each row, since activations can overflow float16
            size = x.abs().amax(1, keepdim=True).clamp(min=1)
            y = functional.linear((x / size).half(), weight.values[0]) * size
        else:
            y = functional.linear(x.to(dtype), weight.values[0]).float()
        return y if weight.bias is None else y + weight.bias

    def _stateful(
        self, op: ops.Stateful | ops.Keep | ops.Recall, x: list[Tensor], rows: Rows
    ) -> Tensor:
        cache = self._caches[op.layer if isinstance(op, ops.Stateful) else op.store]
        match op:
            case ops.Attention():
                angles = x.pop() if len(x) > len(op.inputs) else None
                sinks = x.pop()[0] if op.has_sinks else None
                queries = self._kernels.rope_and_store(op, x, angles, cache, rows)
                y = self._kernels.paged_attention(op, queries, cache, rows, sinks)
                if rows.placed and isinstance(op, ops.ImageAttention):
                    rows.placed.attend(op, queries, cache, rows.tables, y)
                return y
            case ops.LatentAttention():
                position = rows.position - op.lag
                blocks = rows.blocks(cache, op.state.group, position)
                cache[blocks, position % BLOCK_TOKENS] = torch.cat(x[2:], 1).to(cache.dtype)
                return self._kernels.latent_attention(op, x[0], x[1], cache, rows)
            case ops.Mamba2():
                y = self._kernels.delta_rule(op, *mamba2_inputs(op, *x), cache, rows)
                return y + x[0] * x[4].repeat_interleave(op.state.head_size, 1)
            case ops.DeltaRule():
                return self._kernels.delta_rule(op, *delta_inputs(op.state, *x), cache, rows)
            case ops.Keep():
                cache[
                    rows.blocks(cache, CacheGroup.FULL, rows.position), rows.position % BLOCK_TOKENS
                ] = x[0].to(cache.dtype)
                return x[0][:, :0]
            case ops.Recall():
                position = rows.position - op.lag
                return cache[
                    rows.blocks(cache, CacheGroup.FULL, position), position % BLOCK_TOKENS
                ].float()
        y = causal_conv1d(x[0], x[1][0], cache, rows)
        return y + x[2] if x[2:] else y

    def _plain(self, op: Op, x: list[Tensor], rows: Rows) -> Tensor:
        match op:
            case ops.Add():
                return x[0] + x[1]
            case ops.ImageEmbedding():
                return rows.placed.embed(op, x[0]) if rows.placed else x[0]
            case ops.Clamp():
                return x[0].clamp(x[1], x[2])
            case ops.ClampedSwiglu():
                gate, up = x[0].clamp(max=op.bound), x[1].clamp(-op.bound, op.bound)
                return gate * (gate / op.limit).sigmoid() * (up + 1)
            case ops.AttentionTemperature():
                return 1 + op.beta * (rows.position[:, None].clamp(min=0) // op.period).log1p()
            case ops.Activate():
                activation = _ACTIVATIONS[op.kind]
                y = activation(x[0]) if op.limit == 1 else activation(x[0] / op.limit) * op.limit
                return y * x[1] if x[1:] else y
            case ops.RopeTable():
                axes = self._axes.get(op.output.source)
                position = rows.position[:, None] if axes is None else rows.axes()[:, axes]
                angles = position.float() * self._constants[op.output.source]
                return torch.cat([angles.cos(), angles.sin()], 1) * op.factor
            case ops.Rope():
                return _rope(op, x[0], x[1])
            case ops.Concat():
                return torch.cat(x, 1) * op.factor
            case ops.StridedSlice():
                parts = x[0].unflatten(1, (-1, op.period))
                return parts[
                    ..., op.offset : op.offset + op.output.width // parts.shape[1]
                ].flatten(1)
            case ops.ScatterLogits():
                y = x[0].new_full((len(x[0]), op.output.width), -1e30)
                return y.index_copy(1, self._constants[op.output.source], x[0])
            case ops.Route():
                return route(op, *x)
            case ops.CombineExperts():
                weights = x[1].chunk(2, 1)[1]
                return (x[0].unflatten(1, (weights.shape[1], -1)) * weights[..., None]).sum(1)
            case ops.EncoderAttention():
                return encoder_attention(op, rows, *x)
            case ops.Pool():
                return pool(op, rows, x[0])
            case ops.AllGather():
                own = x[0].unflatten(1, (op.slots, -1))
                own = functional.pad(own, (0, max(op.widths) - own.shape[2])).contiguous()
                every = [torch.empty_like(own) for _ in op.widths]
                torch.distributed.all_gather(every, own)
                return torch.cat(
                    [part[..., :n] for part, n in zip(every, op.widths, strict=True)], 2
                ).flatten(1)
        raise NotImplementedError(f"no torch version of {type(op).__name__}")


def _narrowed(x: Tensor) -> Tensor:
    """For tensor cores. Kernels decode quantised weights to the dtype of their input."""
    return x.bfloat16() if x.is_cuda else x


def _read(values: Mapping[int, Tensor], value: Value) -> Tensor:
    return values[value.source][:, value.offset : value.offset + value.width]


def _rope(op: ops.Rope, x: Tensor, table: Tensor) -> Tensor:
    heads, width = x.unflatten(1, (-1, op.head_size)), table.shape[1]
    pairs, (cosines, sines) = heads[..., :width], table[:, None].chunk(2, 2)
    a, b = (pairs[..., ::2], pairs[..., 1::2]) if op.interleaved else pairs.chunk(2, 2)
    rotated = [a * cosines - b * sines, b * cosines + a * sines, heads[..., width:]]
    return torch.cat(rotated, 2).flatten(1)
