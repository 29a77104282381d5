"""How far a precision plan's predictions are from float32's.

The method is that of llama.cpp's perplexity tool, so that figures can be compared: the text is cut
into chunks that are read separately, and the second half of each is scored.
"""

import math
from array import array
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from warmline.engine.step import Backend, Entry, Settings, Step
from warmline.errors import EngineError
from warmline.loading import Blueprint
from warmline.progress import track
from warmline.starting import load_backend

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


def compare(chosen: Blueprint, reference: Blueprint, chunks: list[list[int]]) -> Quality:
    rows = []
    with (
        closing(load_backend(chosen)) as backend,
        closing(load_backend(reference)) as exact_backend,
    ):
        for chunk in track(chunks, "Comparing"):
            for token, ours, exact in zip(
                chunk[len(chunk) // 2 + 1 :],
                _second_half(chosen, backend, chunk),
                _second_half(reference, exact_backend, chunk),
                strict=True,
            ):
                divergence = (np.exp(exact) * (exact - ours)).sum()
                rows.append(
                    (divergence, ours.argmax() == exact.argmax(), ours[token], exact[token])
                )
    divergence, agreement, logprob, exact_logprob = np.mean(rows, axis=0).tolist()
    return Quality(len(rows), divergence, agreement, math.exp(-logprob), math.exp(-exact_logprob))


def _second_half(
    blueprint: Blueprint, backend: Backend, chunk: list[int]
) -> Iterator[NDArray[np.float64]]:
    """The log probability of every token, at each position that is scored."""
    tokens, vocabulary = array("i", chunk), blueprint.facts.vocabulary
    blocks, passing = blueprint.tables(len(chunk))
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
