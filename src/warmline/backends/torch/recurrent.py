"""Recurrent layers: their short convolution, and the inputs of the `delta_rule` kernel."""

import torch
from torch import Tensor
from torch.nn import functional

from warmline.backends.torch.batch import Rows
from warmline.engine.step import BLOCK_TOKENS
from warmline.program import ops
from warmline.program.ops import CacheGroup


def delta_inputs(state: ops.RecurrentState, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Per value head: the L2-normalised query, and a record of key, value, decay and beta."""
    q, k, v, decays, rates, logs, shifts = inputs

    def unit(x: Tensor) -> Tensor:
        x = x.unflatten(1, (-1, 1, state.key_size))
        x = x * (x.square().sum(3, keepdim=True) + 1e-6).rsqrt()
        return x.expand(-1, -1, state.heads // x.shape[1], -1).flatten(1, 2)

    gates = torch.stack(
        [(-logs.exp() * functional.softplus(decays + shifts)).exp(), rates.sigmoid()], 2
    )
    return unit(q) * state.key_size**-0.5, torch.cat(
        [unit(k), v.unflatten(1, (state.heads, -1)), gates], 2
    )


def mamba2_inputs(op: ops.Mamba2, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The same, with C as the query, B as the key, x as the value and the time step as beta."""
    x, dt, a_log, dt_bias, _, b, c = inputs

    def by_head(grouped: Tensor) -> Tensor:
        grouped = grouped.unflatten(1, (-1, op.state.key_size))
        return grouped.repeat_interleave(op.state.heads // grouped.shape[1], 1)

    step = functional.softplus(dt + dt_bias).clamp(*op.dt_limit)
    gates = torch.stack([(-a_log.exp() * step).exp(), step], 2)
    return by_head(c), torch.cat([by_head(b), x.unflatten(1, (op.state.heads, -1)), gates], 2)


def causal_conv1d(x: Tensor, weights: Tensor, cache: Tensor, rows: Rows) -> Tensor:
    taps, y = weights.view(x.shape[1], -1).flip(1), torch.zeros_like(x)
    start, end = rows.starts[rows.sequence], (rows.starts + rows.counts)[rows.sequence]
    for back in range(taps.shape[1]):
        position = rows.position - back
        stored = cache[
            rows.blocks(cache, CacheGroup.RECURRENT, position), :, position % BLOCK_TOKENS
        ].flatten(1)
        stored = torch.where((position >= 0)[:, None], stored, 0)
        y += torch.where((position >= start)[:, None], x.roll(back, 0), stored) * taps[:, back]
    # A recurrent block table may repeat a block, so two rows can share a slot: the later one wins.
    blocks, later = (
        rows.blocks(cache, CacheGroup.RECURRENT, rows.position),
        rows.position + BLOCK_TOKENS,
    )
    is_replaced = (later < end) & (rows.blocks(cache, CacheGroup.RECURRENT, later) == blocks)
    blocks = torch.where(is_replaced, len(cache) - 1, blocks)
    cache[blocks, :, rows.position % BLOCK_TOKENS] = x.unflatten(1, (cache.shape[1], -1))
    return y
