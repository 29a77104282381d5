"""Samples as csrc/runtime/sampler.cpp does, with the same noise."""

from types import ModuleType

import torch
from torch import Tensor

from warmline.backends.torch.batch import Batch
from warmline.backends.torch.reference_kernels import GOLDEN, mix
from warmline.engine.step import Step

LARGEST = 1e30  # keeps adjusted logits finite


def is_plain(step: Step) -> bool:
    """Whether the step samples by temperature alone, which needs no sort or penalties."""
    s, lengths = step.settings, step.known
    cuts = (s["temperature"] > 0) & ((s["top_k"] > 0) | (s["top_p"] < 1) | (s["min_p"] > 0))
    penalties = (
        (s["repetition_penalty"] != 1)
        | (s["presence_penalty"] != 0)
        | (s["frequency_penalty"] != 0)
    )
    lists = step.bias_tokens.lengths + step.masks.lengths
    return not (cuts | penalties | (lists > 0) | (s["min_length"] > lengths)).any()


def sample(
    logits: Tensor,
    batch: Batch,
    sequence: Tensor,
    length: Tensor,
    places: Tensor,
    is_plain: bool,
    kernels: ModuleType,
) -> Tensor:
    """The token after the first `length` of each row's sequence, or -1 if logits are not finite."""
    is_finite = logits.isfinite().all(1)
    logits = logits if is_plain else _adjusted(logits, batch, sequence, length, places)
    top, likeliest = logits.max(1)
    temperature = batch["temperature"][sequence]
    weights = ((logits - top[:, None]) / temperature.clamp(min=1e-30)[:, None]).exp()
    weights = weights if is_plain else _shortlisted(weights, logits, batch, sequence)
    drawn = kernels.exponential_race(
        weights, mix(mix(batch["seed"][sequence] + GOLDEN) + length * GOLDEN)
    )
    return torch.where(is_finite, torch.where(temperature > 0, drawn, likeliest), -1)


def score(logits: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each token's rank, its id followed by the top `count` ids, and their logprobs."""
    tokens = tokens.clamp(min=0)[:, None]
    own, ids = logits.gather(1, tokens), torch.arange(logits.shape[1], device=logits.device)
    rank = 1 + ((logits > own) | ((logits == own) & (ids < tokens))).sum(1)
    listed = torch.cat([tokens, logits.topk(min(count, len(ids))).indices], 1)
    return rank, listed.int(), logits.log_softmax(1).gather(1, listed)


def _adjusted(
    logits: Tensor, batch: Batch, sequence: Tensor, length: Tensor, places: Tensor
) -> Tensor:
    def setting(name: str) -> Tensor:
        return batch[name][sequence, None]

    history = batch.tokens[sequence].long()
    positions = torch.arange(history.shape[1], device=logits.device)
    is_past = positions < length[:, None]
    # Padding adds zeros. Spreading it over the vocabulary avoids atomic contention on token 0.
    history = torch.where(is_past, history, positions % logits.shape[1])
    seen, counts = (
        torch.zeros_like(logits).scatter_add_(1, history, among.float())
        for among in (is_past, is_past & (positions >= setting("prompt_length")))
    )
    logits, penalty = logits + batch.biases[sequence], setting("repetition_penalty")
    logits = torch.where(
        seen > 0, torch.where(logits > 0, logits / penalty, logits * penalty), logits
    )
    logits = (
        logits - counts * setting("frequency_penalty") - (counts > 0) * setting("presence_penalty")
    )
    is_early = batch.stops[sequence] & (length[:, None] < setting("min_length"))
    logits = logits.clamp(-LARGEST, LARGEST).masked_fill(is_early, -2 * LARGEST)
    ids = torch.arange(logits.shape[1], device=logits.device)
    is_banned = (batch.masks[places][:, ids // 8] >> (ids % 8).to(torch.uint8) & 1) == 0
    return logits.masked_fill(is_banned & batch.is_masked[places, None], -3 * LARGEST)


def _shortlisted(weights: Tensor, logits: Tensor, batch: Batch, sequence: Tensor) -> Tensor:
    """Zero for the tokens that fail min_p, then top_k, then top_p."""
    top_k, top_p, min_p = (batch[name][sequence, None] for name in ("top_k", "top_p", "min_p"))
    order = logits.argsort(dim=1, descending=True, stable=True)
    ranked, ranks = weights.gather(1, order), torch.arange(logits.shape[1], device=logits.device)
    ranked = ranked * ((ranked >= min_p) & ((ranks < top_k) | (top_k == 0)))
    sums = ranked.cumsum(1)
    is_kept = (sums - ranked < top_p * sums[:, -1:]) | (top_p >= 1) | (ranks == 0)
    return torch.zeros_like(weights).scatter_(1, order, ranked * is_kept)
