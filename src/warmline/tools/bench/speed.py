"""Tokens a second through `LLM.generate`, on random token ids with greedy sampling."""

import time
from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from warmline.api.llm import LLM
from warmline.errors import ContextLengthError
from warmline.sampling_params import SamplingParams


class Load(NamedTuple):
    """With no new tokens, prefill is timed. Otherwise decoding is, and prefill is left out."""

    streams: int
    prompt_tokens: int
    new_tokens: int

    @property
    def name(self) -> str:
        if not self.new_tokens:
            return "prompt"
        return "1 stream" if self.streams == 1 else f"{self.streams} streams"


STANDARD_LOADS = (Load(1, 512, 0), Load(1, 16, 24), Load(4, 16, 24), Load(16, 16, 24))


def tokens_a_second(
    llm: LLM, load: Load, random: np.random.Generator, adapters: Sequence[str] = ()
) -> float:
    """The streams take `adapters` in turn."""
    model_config = llm._loaded.model_config
    if load.prompt_tokens + load.new_tokens >= model_config.context_length:
        raise ContextLengthError(
            f"the {load.name} load does not fit in the context of "
            f"{model_config.context_length} tokens"
        )
    prompts = random.integers(model_config.vocabulary, size=(load.streams, load.prompt_tokens))
    # The first token comes with the prompt.
    params = SamplingParams(max_tokens=load.new_tokens + 1, temperature=0, ignore_eos=True)
    names = list(islice(cycle(adapters), load.streams)) or None
    started = time.monotonic()
    outputs = llm.generate(prompts, params, names, use_tqdm=False)
    ended = time.monotonic()
    if not load.new_tokens:
        return prompts.size / (ended - started)
    decoding_from = min(output.metrics.first_token_time or started for output in outputs)
    return load.streams * load.new_tokens / (ended - decoding_from)
