"""How far a precision plan's predictions are from float32's.

The method is that of llama.cpp's perplexity tool, so that figures can be compared: the text is cut
into chunks that are read separately, and the second half of each is scored.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from warmline.backends.memory import size_text
from warmline.engine.request import RequestOptions
from warmline.engine.step import BLOCK_TOKENS
from warmline.errors import LoadError
from warmline.program.ops import CacheGroup
from warmline.runtime.loaded_model import LoadedModel
from warmline.runtime.loader import ModelPlan
from warmline.runtime.options import Options
from warmline.sampling_params import SamplingParams
from warmline.system.progress import track

WINDOW = 64  # positions scored by one request; each has a score for the whole vocabulary
SCORE_BYTES = 32  # a token's id and log probability, as the backend gives them and as they are kept


@dataclass(frozen=True)
class Quality:
    tokens: int
    kl_divergence: float
    top_token_agreement: float
    perplexity: float
    float32_perplexity: float


def cut_into_chunks(tokens: list[int], length: int) -> list[list[int]]:
    chunks = (tokens[start : start + length] for start in range(0, len(tokens), length))
    return [chunk for chunk in chunks if len(chunk) > 2]


def for_scoring(options: Options) -> Options:
    """Each request resumes from the last one's prefix, which is not worth keeping on disk."""
    return replace(
        options, max_num_batched_tokens=WINDOW, enable_prefix_caching=True, disk_cache_bytes=0
    )


def fit_together(model: str, precisions: Sequence[Options], chunk_tokens: int) -> list[Options]:
    """Gives each a context of one chunk and a KV cache for it, and checks that all fit at once."""
    fitted, needed = [], 0
    for options in precisions:
        # A length that the user named stays, since it may change RoPE's frequencies.
        options = replace(options, max_model_len=options.max_model_len or chunk_tokens)
        plan = ModelPlan(model, options)
        if options.kv_cache_memory_bytes is None:
            options = replace(options, kv_cache_memory_bytes=_cache_bytes(plan))
            plan = ModelPlan(model, options)
        fitted.append(options)
        needed += plan.memory.total + WINDOW * plan.model_config.vocabulary * SCORE_BYTES
    if needed > plan.memory.free:
        raise LoadError(
            f"quality holds the model and its float32 reference at once, which needs "
            f"{size_text(needed)} of memory, but only {size_text(plan.memory.free)} is free"
        )
    return fitted


def _cache_bytes(plan: ModelPlan) -> int:
    tokens = plan.program.context_length
    blocks = {CacheGroup.FULL: math.ceil(tokens / BLOCK_TOKENS) + 1} | {
        spec.group: spec.reserved_blocks(tokens) + spec.prefill_blocks(WINDOW)
        for spec in plan.window_specs
    }
    # Twice, since the plan may give the other groups half of any budget.
    return 2 * sum(count * plan.memory.block_bytes[group] for group, count in blocks.items())


def compare(
    candidates: Sequence[LoadedModel], reference: LoadedModel, chunks: list[list[int]]
) -> list[Quality]:
    rows = []  # by position, then by candidate
    for chunk in track(chunks, "Comparing"):
        scores = (_second_half(model, chunk) for model in (reference, *candidates))
        for token, exact, *others in zip(chunk[len(chunk) // 2 + 1 :], *scores, strict=True):
            rows.append([_difference(ours, exact, token) for ours in others])
    return [
        Quality(len(rows), divergence, agreement, math.exp(-logprob), math.exp(-exact_logprob))
        for divergence, agreement, logprob, exact_logprob in np.mean(rows, axis=0).tolist()
    ]


def _difference(
    ours: NDArray[np.float64], exact: NDArray[np.float64], token: int
) -> tuple[float, bool, float, float]:
    divergence = (np.exp(exact) * (exact - ours)).sum()
    return divergence, bool(ours.argmax() == exact.argmax()), ours[token], exact[token]


def _second_half(model: LoadedModel, chunk: list[int]) -> Iterator[NDArray[np.float64]]:
    """The log probability of every token, at each position that is scored."""
    params = SamplingParams(max_tokens=0, prompt_logprobs=-1)
    for start in range(len(chunk) // 2, len(chunk) - 1, WINDOW):
        prompt = chunk[: start + WINDOW + 1]
        request = model.request(prompt, params, RequestOptions(raw_scores_from=start))
        list(model.run([request]))
        for score in request.prompt_scores:
            logprobs = np.empty(model.model_config.vocabulary)
            logprobs[score.tokens] = score.logprobs
            yield logprobs
