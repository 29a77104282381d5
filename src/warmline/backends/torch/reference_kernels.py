"""Plain PyTorch versions of kernels.py. They run on a CPU, and the Triton kernels must match."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from warmline.backends.torch.adapters import AdapterBank
from warmline.backends.torch.batch import Rows
from warmline.backends.torch.quantized import QuantizedMatrix
from warmline.backends.torch.weights import Weight
from warmline.engine.step import BLOCK_TOKENS
from warmline.program.ops import Attention, CacheGroup, DeltaRule, LatentAttention, Mamba2

GOLDEN = 0x9E3779B97F4A7C15 - 2**64  # SplitMix64's increment, signed since torch has no uint64


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, centre: bool, epsilon: float) -> Tensor:
    parts = x.unflatten(1, (-1, len(weight)))
    parts = parts - parts.mean(2, keepdim=True) if centre else parts
    y = parts * (parts.square().mean(2, keepdim=True) + epsilon).rsqrt() * weight
    return (y if bias is None else y + bias).flatten(1)


def rope_and_store(
    op: Attention, inputs: list[Tensor], angles: Tensor | None, cache: Tensor, rows: Rows
) -> Tensor:
    """Applies RoPE, writes any keys and values to the KV cache, and returns the queries."""
    heads = [x.unflatten(1, (-1, op.state.head_size)) for x in inputs]
    if angles is not None:
        cosines, sines = angles[:, None].chunk(2, 2)
        for index, x in enumerate(heads[:2]):
            a, b = x[..., : angles.shape[1]].chunk(2, 2)
            rotated = [a * cosines - b * sines, b * cosines + a * sines, x[..., angles.shape[1] :]]
            heads[index] = torch.cat(rotated, 2)
    position = rows.position - op.lag
    blocks = rows.blocks(cache, op.state.group, position)
    for part, x in enumerate(heads[1:]):
        cache[blocks, :, part, position % BLOCK_TOKENS] = x.to(cache.dtype)
    return heads[0].flatten(1)


def paged_attention(
    op: Attention, queries: Tensor, cache: Tensor, rows: Rows, sinks: Tensor | None = None
) -> Tensor:
    y, window = torch.zeros_like(queries), op.window or 2**31
    for own, start, table in _sequences(rows, op.state.group):
        query_at = torch.arange(own.stop - own.start, device=y.device) + start - op.lag
        key_at = torch.arange(
            max(0, start - op.lag - window + 1), int(query_at[-1]) + 1, device=y.device
        )
        keys, values = (
            cache[table[key_at // BLOCK_TOKENS], :, :, key_at % BLOCK_TOKENS]
            .float()
            .permute(2, 1, 0, 3)
        )
        distance = query_at[:, None] - key_at
        heads = queries[own].unflatten(1, (-1, op.state.head_size)).transpose(0, 1)
        mask = (distance >= 0) & (distance < window)
        if sinks is None and not op.soft_cap:
            mixed = functional.scaled_dot_product_attention(
                heads, keys, values, mask, scale=op.scale, enable_gqa=True
            )
        else:
            mixed = _eager_attention(op, heads, keys, values, mask, sinks)
        y[own] = mixed.transpose(0, 1).flatten(1)
    return y


def _eager_attention(
    op: Attention, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, sinks: Tensor | None
) -> Tensor:
    """With a soft cap or sinks, which PyTorch's fused attention lacks."""
    keys, values = (x.repeat_interleave(len(queries) // len(x), 0) for x in (keys, values))
    scores = queries @ keys.mT * op.scale
    if op.soft_cap:
        scores = (scores / op.soft_cap).tanh() * op.soft_cap
    scores = scores.masked_fill(~mask, -torch.inf)
    total = scores.logsumexp(2, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks[:, None, None])
    return (scores - total).exp() @ values


def latent_attention(
    op: LatentAttention, queries: Tensor, rope_queries: Tensor, cache: Tensor, rows: Rows
) -> Tensor:
    """Over a cache that already holds these rows' latents and RoPE keys."""
    y, size = torch.zeros_like(queries), op.state.head_size
    heads = [queries.unflatten(1, (-1, size)), rope_queries.unflatten(1, (-1, op.state.rope_size))]
    for own, start, table in _sequences(rows, op.state.group):
        asking = torch.arange(own.stop - own.start, device=y.device) + start - op.lag
        seen = torch.arange(int(asking[-1]) + 1, device=y.device)
        keys = cache[table[seen // BLOCK_TOKENS], seen % BLOCK_TOKENS].float()
        scores = torch.cat([part[own] for part in heads], 2) @ keys.T * op.scale
        scores = scores.masked_fill(asking[:, None, None] < seen, -torch.inf)
        y[own] = (scores.softmax(2) @ keys[:, :size]).flatten(1)
    return y


def delta_rule(
    op: DeltaRule | Mamba2, queries: Tensor, records: Tensor, cache: Tensor, rows: Rows
) -> Tensor:
    """Gated DeltaNet. Both inputs are [row][head]; a record is key, value, decay and beta."""
    keys, values = op.state.key_size, op.state.head_size
    matrices = cache[..., : keys * values].unflatten(2, (keys, values))
    kept = cache[..., keys * values :].unflatten(2, (BLOCK_TOKENS, -1))

    def advanced(matrix: Tensor, record: Tensor) -> Tensor:
        key, value, decay, rate = record[:, None].split([keys, values, 1, 1], 2)
        if isinstance(op, DeltaRule):  # Mamba-2 has no such correction
            value = value - key @ (decay * matrix)
        return decay * matrix + key.mT * (rate * value)

    y = records.new_zeros((*records.shape[:2], values))
    for own, start, table in _sequences(rows, op.state.group):
        block = table[max(start - 1, 0) // BLOCK_TOKENS]
        matrix = matrices[block].clone() if start else torch.zeros_like(matrices[0])
        for slot in range((start - 1) % BLOCK_TOKENS + 1 if start else 0):
            matrix = advanced(matrix, kept[block, :, slot])
        for position, row in enumerate(range(own.start, own.stop), start):
            block = table[position // BLOCK_TOKENS]
            if position % BLOCK_TOKENS == 0:
                matrices[block] = matrix
            kept[block, :, position % BLOCK_TOKENS] = records[row]
            matrix = advanced(matrix, records[row])
            y[row] = (queries[row, :, None] @ matrix)[:, 0]
    return y.flatten(1)


def int8_linear(x: Tensor, weight: Weight) -> Tensor:
    assert weight.scales is not None
    return x.float() @ weight.values[0].float().T * weight.scales[0]


def quantized_linear(x: Tensor, matrix: QuantizedMatrix, chosen: Tensor | None = None) -> Tensor:
    """For a mixture, x is [row][slot][input], and `chosen` has each slot's expert."""
    _, outputs, inputs = matrix.shape
    y, height = torch.zeros((*x.shape[:-1], outputs), device=x.device), max(1, 2**20 // inputs)
    for expert in [0] if chosen is None else chosen.unique().tolist():
        own = ... if chosen is None else chosen == expert
        runs = (slice(start, start + height) for start in range(0, outputs, height))
        y[own] = torch.cat([x[own].float() @ matrix.decode(expert, run).T for run in runs], 1)
    return y.flatten(1)


def experts(x: Tensor, chosen: Tensor, weight: Weight) -> Tensor:
    """x is [row][slot][input], and `chosen` has each slot's expert."""
    y = x.new_zeros((*chosen.shape, weight.values.shape[1]))
    for expert in chosen.unique().tolist():
        scales = 1 if weight.scales is None else weight.scales[expert]
        y[chosen == expert] = x[chosen == expert] @ weight.values[expert].float().T * scales
    return y.flatten(1)


def add_lora(x: Tensor, y: Tensor, bank: AdapterBank, module: str, slots: Tensor) -> None:
    """Adds to each row of y the LoRA update of that row's own adapter, in place.

    For experts, `slots` has each row's entry in the bank's directory, which also names its expert.
    """
    for entry in slots[slots >= 0].unique().tolist():
        expert, slot = divmod(entry, bank.slots)
        if patch := bank.patches[slot].get(module.replace("*", str(expert))):
            own = slots == entry
            y[own] = patch.finish(
                y[own], None if patch.down is None else x[own] @ patch.down.float().T
            )


def exponential_race(weights: Tensor, keys: Tensor) -> Tensor:
    """Samples each row in proportion to its weights: the argmin of Exp(1) noise / weight.

    This equals the Gumbel-max trick. The noise is a hash of the row's key and the token.
    """
    tokens = torch.arange(weights.shape[1], device=weights.device)
    uniform = (_shifted(mix(keys[:, None] + tokens * GOLDEN), 12).double() + 0.5) * 2.0**-52
    return (-torch.log1p(-uniform) / weights).argmin(1)


def mix(x: Tensor) -> Tensor:
    """SplitMix64's finaliser, as in csrc/runtime/sampler.cpp."""
    x = (x ^ _shifted(x, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ _shifted(x, 27)) * (0x94D049BB133111EB - 2**64)
    return x ^ _shifted(x, 31)


def _shifted(x: Tensor, bits: int) -> Tensor:
    return x >> bits & (1 << 64 - bits) - 1


def _sequences(rows: Rows, group: CacheGroup) -> Iterator[tuple[slice, int, Tensor]]:
    """The rows, first position and block table of each sequence in this forward pass."""
    first = 0
    for index, (start, count) in enumerate(
        zip(rows.starts.tolist(), rows.counts.tolist(), strict=True)
    ):
        if count:
            yield slice(first, first + count), start, rows.tables[group, index].long()
        first += count
