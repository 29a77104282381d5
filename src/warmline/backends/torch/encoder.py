"""The ops that read a whole sequence and keep nothing: encoder attention, and pooling."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from warmline.backends.torch.batch import Rows
from warmline.program.ops import EncoderAttention, Pool

QUERY_ROWS = 1024  # at a time, which bounds the memory of scores and masks


def encoder_attention(
    op: EncoderAttention, rows: Rows, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None
) -> Tensor:
    y = torch.zeros_like(q)
    q, k, v = (x.unflatten(1, (-1, op.head_size)).transpose(0, 1)[None] for x in (q, k, v))
    by_bucket = None if bias is None else bias[0].view(q.shape[1], -1)
    for _, start, end in _sequences(rows):
        keys = torch.arange(start, end, device=y.device)
        for first in range(start, end, QUERY_ROWS):
            own = slice(first, min(first + QUERY_ROWS, end))
            queries = torch.arange(own.start, own.stop, device=y.device)
            attended = functional.scaled_dot_product_attention(
                q[:, :, own],
                k[:, :, start:end],
                v[:, :, start:end],
                _mask(op, keys - queries[:, None], by_bucket),
                scale=op.scale,
                enable_gqa=q.shape[1] != k.shape[1],
            )
            y[own] = attended[0].transpose(0, 1).flatten(1)
    return y


def _mask(op: EncoderAttention, ahead: Tensor, by_bucket: Tensor | None) -> Tensor | None:
    """What is added to the scores. `ahead` is how far each key lies after each query."""
    if by_bucket is None and op.window == (None, None):
        return None
    mask = torch.zeros(ahead.shape, device=ahead.device)
    if by_bucket is not None:
        reach, buckets = len(op.buckets) // 2, torch.tensor(op.buckets, device=ahead.device)
        mask = by_bucket[:, buckets[ahead.clamp(-reach, reach) + reach]]
    for distance, most in zip((-ahead, ahead), op.window, strict=True):
        mask = mask if most is None else mask.masked_fill(distance > most, -torch.inf)
    return mask


def pool(op: Pool, rows: Rows, x: Tensor) -> Tensor:
    y, skipped = torch.zeros_like(x), rows.pooled_from.clamp(min=0).tolist()
    for index, start, end in _sequences(rows):
        first = start + skipped[index]
        own = x[first:end]
        match op.mode:
            case "mean":
                y[first] = own.mean(0)
            case "mean_sqrt_len_tokens":
                y[first] = own.sum(0) / len(own) ** 0.5
            case "weightedmean":
                weights = rows.position[first:end, None] + 1
                y[first] = (own * weights).sum(0) / weights.sum()
            case "max":
                y[first] = own.amax(0)
            case "lasttoken":
                y[first] = own[-1]
    return y


def _sequences(rows: Rows) -> Iterator[tuple[int, int, int]]:
    """Each one's index, first row and end."""
    start = 0
    for index, count in enumerate(rows.counts.tolist()):
        if count:
            yield index, start, start + count
        start += count
