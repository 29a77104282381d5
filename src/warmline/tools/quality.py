"""How far a precision plan's predictions are from float32's.

The method is that of llama.cpp's perplexity tool, so that figures can be compared: the text is cut
into chunks that are read separately, and the second half of each is scored.
"""

import math
from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from warmline.engine.step import Backend, Entry, Settings, Step
from warmline.errors import EngineError
from warmline.runtime.loader import ModelPlan
from warmline.runtime.startup import load_backend
from warmline.system.progress import track

STEP_ROWS = 64  # each row's scores are as long as the vocabulary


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


def compare(
    candidates: Sequence[ModelPlan], reference: ModelPlan, chunks: list[list[int]]
) -> list[Quality]:
    rows = []  # by position, then by candidate
    with ExitStack() as stack:
        loaded = [
            (plan, stack.enter_context(closing(load_backend(plan))))
            for plan in (reference, *candidates)
        ]
        for chunk in track(chunks, "Comparing"):
            for token, exact, *others in zip(
                chunk[len(chunk) // 2 + 1 :],
                *(_second_half(*pair, chunk) for pair in loaded),
                strict=True,
            ):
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


def _second_half(
    plan: ModelPlan, backend: Backend, chunk: list[int]
) -> Iterator[NDArray[np.float64]]:
    """The log probability of every token, at each position that is scored."""
    tokens, vocabulary = array("i", chunk), plan.model_config.vocabulary
    blocks, passing = plan.tables(len(chunk))
    settings = Settings(prompt_length=len(chunk), prompt_logprobs=vocabulary)
    for start in range(0, len(chunk), STEP_ROWS):
        end = min(start + STEP_ROWS, len(chunk))
        backend.submit(
            Step.of([Entry(tokens, blocks, start, end, 0, len(chunk) // 2, settings, passing)])
        )
        (outcome,) = backend.result()
        if outcome.failed:
            raise EngineError("the model's logits were not finite")
        for score in outcome.prompt_scores:
            logprobs = np.empty(vocabulary)
            logprobs[score.tokens] = score.logprobs
            yield logprobs
