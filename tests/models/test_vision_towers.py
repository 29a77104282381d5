"""Each vision family against transformers, on tiny random checkpoints."""

import pytest

from checks import bits
from vision import IMAGE_TOKEN, MODELS, asked, picture, reference_logprobs
from warmline import LLM, SamplingParams

SCORED = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=1, prompt_logprobs=0)
IMAGES = [picture(1, 90, 47), picture(2, 21, 58)]
QUESTION = [asked("Compare ", IMAGES[0], " with ", IMAGES[1], " and say how they differ.")]


def largest_error(name, folder, result):
    reply = result.outputs[0]
    tokens = result.prompt_token_ids + reply.token_ids
    expected = reference_logprobs(name, folder, tokens, IMAGES)
    scores = result.prompt_logprobs[1:] + reply.logprobs
    pairs = enumerate(zip(tokens[1:], scores, strict=True))
    return max(abs(found[token].logprob - expected[at, token]) for at, (token, found) in pairs)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("name", MODELS)
def test_a_tower_matches_transformers(name, backend, vision_folder, monkeypatch):
    monkeypatch.setenv("WARMLINE_BACKEND", backend)
    folder, rows = vision_folder(name), 75 if name == "gemma4" else 19
    with LLM(folder, dtype="float32", threads=1, max_num_batched_tokens=rows) as llm:
        (result,) = llm.chat(QUESTION, SCORED)
    assert IMAGE_TOKEN in result.prompt_token_ids
    assert largest_error(name, folder, result) < 5e-3


@pytest.mark.parametrize("name", ["gemma3", "qwen2_5_vl", "qwen3_5"])
def test_the_bits_are_the_same_alone_batched_and_cached(name, vision_folder):
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=1)
    others = [[asked(IMAGES[1], "Why?")], [asked("No image. " * 9)]]
    with LLM(vision_folder(name), threads=1, enable_prefix_caching=False) as llm:
        (alone,) = llm.chat(QUESTION, params)
    with LLM(vision_folder(name), threads=2, max_num_batched_tokens=23) as llm:
        batched = llm.chat([others[0], QUESTION, others[1]], params)[1]
        (cached,) = llm.chat(QUESTION, params)
    assert cached.num_cached_tokens
    assert bits(alone) == bits(batched) == bits(cached)
