"""How far a precision plan's predictions are from float32's.

The method is that of llama.cpp's perplexity tool, so that figures can be compared: the text is cut
into chunks that are read separately, and the second half of each is scored.
"""

import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from warmline.engine.step import BLOCK_TOKENS, Backend, Entry, Settings, Step
from warmline.errors import EngineError
from warmline.progress import track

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
    backend: Backend, reference: Backend, chunks: list[list[int]], vocabulary: int
) -> Quality:
    rows = []
    for chunk in track(chunks, "Comparing"):
        for token, ours, exact in zip(
            chunk[len(chunk) // 2 + 1 :],
            _second_half(backend, chunk, vocabulary),
            _second_half(reference, chunk, vocabulary),
            strict=True,
        ):
            divergence = (np.exp(exact) * (exact - ours)).sum()
            rows.append((divergence, ours.argmax() == exact.argmax(), ours[token], exact[token]))
    divergence, agreement, logprob, exact_logprob = np.mean(rows, axis=0).tolist()
    return Quality(len(rows), divergence, agreement, math.exp(-logprob), math.exp(-exact_logprob))


def _second_half(
    backend: Backend, chunk: list[int], vocabulary: int
) -> Iterator[NDArray[np.float64]]:
    """The log probability of every token, at each position that is scored."""
    tokens, blocks = array("i", chunk), array("i", range(math.ceil(len(chunk) / BLOCK_TOKENS)))
    settings = Settings(prompt_length=len(chunk), prompt_logprobs=vocabulary)
    for start in range(0, len(chunk), STEP_ROWS):
        end = min(start + STEP_ROWS, len(chunk))
        backend.submit(Step.of([Entry(tokens, blocks, start, end, 0, len(chunk) // 2, settings)]))
        (outcome,) = backend.result()
        if outcome.failed:
            raise EngineError("the model's logits were not finite")
        for score in outcome.prompt_scores:
            logprobs = np.empty(vocabulary)
            logprobs[score.tokens] = score.logprobs
            yield logprobs
