"""Launches the Triton kernels. reference_kernels.py says what each function does.

None synchronises with the device, and Triton specialises on no argument that varies between steps.
So CUDA graphs can capture them, and warm-up compiles every variant.
"""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from warmline.backends.torch import triton_sources as sources
from warmline.backends.torch.adapters import AdapterBank
from warmline.backends.torch.batch import Rows, locate_rows
from warmline.backends.torch.quantized import QuantizedMatrix
from warmline.backends.torch.weights import Weight
from warmline.lora.peft_config import MAX_RANK
from warmline.program.ops import Attention, DeltaRule, LatentAttention, Mamba2

TILE = 64


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, centre: bool, epsilon: float) -> Tensor:
    x, size = x.contiguous(), len(weight)
    y = torch.empty_like(x)
    sources.norm[(x.numel() // size,)](
        x, weight, bias, y, epsilon, size, next_power_of_2(size), centre
    )
    return y


def rope_and_store(
    op: Attention, inputs: list[Tensor], angles: Tensor | None, cache: Tensor, rows: Rows
) -> Tensor:
    size, position = op.state.head_size, rows.position - op.lag
    q, k, v = [x.contiguous() for x in inputs] + [None] * (3 - len(inputs))
    assert q is not None
    y, blocks = torch.empty_like(q), rows.blocks(cache, op.state.group, position)
    heads, key_heads = q.shape[1] // size, 0 if k is None else op.state.heads
    half = 0 if angles is None else angles.shape[1] // 2
    sources.rope_and_store[(len(q), heads + key_heads)](
        q,
        k,
        v,
        angles,
        y,
        cache,
        blocks,
        position,
        cache.stride(0),
        heads,
        key_heads,
        half,
        size,
        next_power_of_2(size),
    )
    return y


def paged_attention(
    op: Attention, queries: Tensor, cache: Tensor, rows: Rows, sinks: Tensor | None = None
) -> Tensor:
    size, heads = op.state.head_size, op.state.heads
    group, width = queries.shape[1] // size // heads, max(16, next_power_of_2(size))
    height = max(16 if width > 128 else 32, next_power_of_2(group))
    tokens = height // group  # per tile; a tile never spans two sequences
    tiles = min(len(queries), len(queries) // tokens + len(rows.counts))
    places = torch.arange(tiles, device=queries.device)
    sequence, index, is_live = locate_rows((rows.counts + tokens - 1) // tokens, places)
    first_row = (rows.counts.cumsum(0) - rows.counts)[sequence] + index * tokens
    left = (rows.counts[sequence] - index * tokens).clamp(max=tokens) * is_live
    position = rows.starts[sequence] + index * tokens - op.lag
    described = torch.stack([sequence, first_row, left, position], 1)
    y, table = torch.zeros_like(queries), rows.tables[op.state.group]
    sources.paged_attention[(tiles, heads)](
        queries,
        y,
        cache,
        table,
        described,
        sinks,
        op.scale,
        op.soft_cap or 0.0,
        cache.stride(0),
        table.stride(0),
        op.window or 2**30,
        heads,
        group,
        size,
        height,
        width,
        16 if width > 128 else TILE,
    )
    return y


def latent_attention(
    op: LatentAttention, queries: Tensor, rope_queries: Tensor, cache: Tensor, rows: Rows
) -> Tensor:
    size, rope_size, table = op.state.head_size, op.state.rope_size, rows.tables[op.state.group]
    y, heads = queries.new_empty(queries.shape), queries.shape[1] // size
    places = torch.arange(len(queries), device=queries.device)
    sequence, index, is_live = locate_rows(rows.counts, places)
    lengths = (rows.starts[sequence] + index + 1 - op.lag) * is_live
    sources.latent_attention[(len(queries), cdiv(heads, 16))](
        queries.contiguous(),
        rope_queries.contiguous(),
        y,
        cache,
        table,
        sequence,
        lengths,
        op.scale,
        cache.stride(0),
        table.stride(0),
        heads,
        size,
        rope_size,
        max(16, next_power_of_2(size)),
        max(16, next_power_of_2(rope_size)),
    )
    return y


def delta_rule(
    op: DeltaRule | Mamba2, queries: Tensor, records: Tensor, cache: Tensor, rows: Rows
) -> Tensor:
    state, table, firsts = (
        op.state,
        rows.tables[op.state.group],
        rows.counts.cumsum(0) - rows.counts,
    )
    keys, values = state.key_size, state.head_size
    y = records.new_zeros((len(records), state.heads * values))
    sources.delta_rule[(len(firsts), state.heads)](
        queries.contiguous(),
        records,
        y,
        cache,
        table,
        rows.starts,
        rows.counts,
        firsts,
        cache.stride(0),
        table.stride(0),
        state.heads,
        keys,
        values,
        next_power_of_2(keys),
        next_power_of_2(values),
        isinstance(op, DeltaRule),
        num_warps=8,
    )
    return y


def int8_linear(x: Tensor, weight: Weight) -> Tensor:
    _, outputs, inputs = weight.values.shape
    y, height = torch.empty((len(x), outputs), device=x.device), 16 if len(x) <= 16 else TILE
    sources.int8_linear[(cdiv(outputs, 32), cdiv(len(x), height))](
        x.contiguous(),
        weight.values,
        weight.scales,
        y,
        len(x),
        outputs,
        inputs,
        height,
        32,
        2 * TILE,
    )
    return y


def quantized_linear(x: Tensor, matrix: QuantizedMatrix, chosen: Tensor | None = None) -> Tensor:
    (_, outputs, inputs), fields = matrix.shape, matrix.fields
    y, rows = torch.empty((*x.shape[:-1], outputs), device=x.device), x.numel() // inputs
    height = 16 if rows <= 16 or chosen is not None else TILE
    subgroups = 1 if fields.subscales is None else fields.subscales.shape[2]
    sources.quantized_linear[(cdiv(rows, height) if chosen is None else rows, cdiv(outputs, 32))](
        x.contiguous(),
        None if chosen is None else chosen.contiguous(),
        *fields,
        matrix.table,
        matrix.order,
        y,
        rows,
        outputs,
        inputs,
        matrix.bits,
        matrix.table.shape[1],
        inputs // fields.scales.shape[2],
        inputs // subgroups,
        height,
        32,
        TILE,
    )
    return y.flatten(1)


def experts(x: Tensor, chosen: Tensor, weight: Weight) -> Tensor:
    _, outputs, inputs = weight.values.shape
    y = x.new_empty((len(x), chosen.shape[1] * outputs))
    sources.experts[(chosen.numel(), cdiv(outputs, 32))](
        x.contiguous(),
        chosen.contiguous(),
        weight.values,
        weight.scales,
        y,
        outputs,
        inputs,
        32,
        2 * TILE,
    )
    return y


def add_lora(x: Tensor, y: Tensor, bank: AdapterBank, module: str, slots: Tensor) -> None:
    directory, like = bank.directory[bank.index_of[module] :], bank.example(module)
    low = x.new_empty((len(x), MAX_RANK))
    sources.lora_shrink[(len(x), 4)](
        x.contiguous(), low, directory, slots, like, x.shape[1], MAX_RANK, 4, 512
    )
    sources.lora_expand[(len(x), cdiv(y.shape[1], 256))](
        low, y, directory, slots, like, y.shape[1], MAX_RANK, 256, 16
    )


def exponential_race(weights: Tensor, keys: Tensor) -> Tensor:
    pieces = cdiv(weights.shape[1], 1024)
    times = torch.empty((len(keys), pieces), dtype=torch.float64, device=keys.device)
    winners = torch.empty_like(times, dtype=torch.int64)
    sources.exponential_race[times.shape](
        weights.contiguous(), keys, times, winners, weights.shape[1], pieces, 1024
    )
    return winners.gather(1, times.argmin(1, keepdim=True))[:, 0]
