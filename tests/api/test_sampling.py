import math
from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

import tiny
from checks import greedy, reference_model, table
from warmline import LLM, InputError, SamplingParams

PROMPT = [5, 9, 200]


def replies(llm, **settings):
    (result,) = llm.generate(PROMPT, SamplingParams(**{"max_tokens": 12} | settings))
    return [tuple(reply.token_ids) for reply in result.outputs]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.6, "top_p": 0.7},
        {"temperature": 1.4, "top_k": 12},
        {"temperature": 1.0, "min_p": 0.1},
        {"temperature": 0.9, "min_p": 0.01, "top_k": 40, "top_p": 0.8},
    ],
)
def test_tokens_follow_the_distribution(llm, settings):
    scores = torch.tensor(
        table(llm.generate(PROMPT, greedy(1, logprobs=-1))[0].outputs[0].logprobs)
    )
    for name, warper in (
        ("temperature", TemperatureLogitsWarper),
        ("min_p", MinPLogitsWarper),
        ("top_k", TopKLogitsWarper),
        ("top_p", TopPLogitsWarper),
    ):
        scores = warper(settings[name])(None, scores) if name in settings else scores
    expected = scores.softmax(-1)[0].numpy() * 8000
    drawn = Counter(
        token
        for seed in range(8)
        for (token,) in replies(llm, max_tokens=1, n=1000, seed=seed, **settings)
    )
    observed = np.array([drawn[token] for token in range(tiny.VOCABULARY)])
    assert not observed[expected == 0].any()

    # The test needs about five in a cell, so rare tokens share one.
    cells = np.where(expected >= 5, np.arange(len(expected)), expected.argmax())
    observed, expected = np.bincount(cells, observed), np.bincount(cells, expected)
    assert chisquare(observed[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_noise_is_independent_between_positions(llm):
    bias = {10: 1e6, 11: 1e6}
    (tokens,) = replies(llm, max_tokens=480, seed=0, temperature=1e4, logit_bias=bias)
    pairs = Counter(zip(tokens[::2], tokens[1::2], strict=True))
    assert len(pairs) == 4
    assert chisquare(list(pairs.values())).pvalue > 1e-3


def test_seeds(llm):
    assert len(set(replies(llm, n=4, seed=0))) == 4
    assert replies(llm, n=4, seed=0) == replies(llm, n=4, seed=0) != replies(llm, n=4, seed=1)
    assert replies(llm, n=4) != replies(llm, n=4)


def test_repetition_penalty_equals_transformers(llama):
    expected = reference_model(llama).generate(
        torch.tensor([PROMPT]), max_new_tokens=60, min_new_tokens=60, repetition_penalty=1.5
    )
    with LLM(llama, dtype="float32") as llm:
        (tokens,) = replies(
            llm, max_tokens=60, min_tokens=60, temperature=0, repetition_penalty=1.5
        )
    assert list(tokens) == expected[0, len(PROMPT) :].tolist()


def test_presence_frequency_and_bias_follow_their_definitions(llm):
    settings = {
        "presence_penalty": 0.7,
        "frequency_penalty": -0.3,
        "logit_bias": {9: 4, 30: -math.inf},
    }
    reply = llm.generate(PROMPT, greedy(60, logprobs=-1, **settings))[0].outputs[0]
    counts = np.zeros(tiny.VOCABULARY)
    for token, row in zip(reply.token_ids, table(reply.logprobs), strict=True):
        row[[9, 30]] += 4, -math.inf
        assert token == (row - 0.7 * (counts > 0) + 0.3 * counts).argmax()
        counts[token] += 1
    assert counts.max() > 1


def test_logprobs_are_the_models_own(llm):
    plain = llm.generate(PROMPT, greedy(5, logprobs=3))[0].outputs[0]
    params = SamplingParams(max_tokens=5, top_k=1, temperature=2, ignore_eos=True, logprobs=3)
    assert llm.generate(PROMPT, params)[0].outputs[0] == plain
    chosen = [row[token] for row, token in zip(plain.logprobs, plain.token_ids, strict=True)]
    assert {entry.rank for entry in chosen} == {1}
    assert plain.cumulative_logprob == pytest.approx(sum(entry.logprob for entry in chosen))

    (forced,) = (
        llm.generate(PROMPT, greedy(1, logprobs=0, logit_bias={77: 100}))[0].outputs[0].logprobs
    )
    assert forced == {
        77: llm.generate(PROMPT, greedy(1, logprobs=-1))[0].outputs[0].logprobs[0][77]
    }


def test_min_tokens_holds_off_the_end(llm):
    assert replies(llm, logit_bias={tiny.EOS: 100}) == [(tiny.EOS,)]
    (tokens,) = replies(llm, logit_bias={tiny.EOS: math.inf}, min_tokens=5)
    assert tokens.index(tiny.EOS) == 5


def test_unset_settings_come_from_the_generation_config(folder):
    tiny.edit_json(folder / "generation_config.json", top_k=1, max_new_tokens=7)
    with LLM(folder) as llm:
        assert replies(llm, max_tokens=None) == replies(llm, max_tokens=7, temperature=0)
        assert replies(llm, top_k=0, seed=0) != replies(llm, temperature=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": -1},
        {"temperature": math.nan},
        {"temperature": "1"},
        {"top_p": 0},
        {"top_k": 1.5},
        {"max_tokens": -1},
        {"min_tokens": 5, "max_tokens": 2},
        {"n": 0},
        {"seed": 2**70},
        {"stop": [""]},
        {"stop": 5},
        {"logit_bias": {"a": 1}},
        {"logit_bias": {1: math.nan}},
        {"repetition_penalty": 0},
    ],
)
def test_bad_settings_are_refused_by_name(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        SamplingParams(**settings)
