"""Seeded requests with every kind of setting."""

import tiny
from warmline import SamplingParams

ALONE = {
    "threads": 1,
    "max_num_seqs": 1,
    "num_scheduler_steps": 1,
    "enable_prefix_caching": False,
    "speculative_model": "none",
}


def random_requests(rng, count):
    shared = tiny.random_tokens(rng, 150)
    prompts = [
        shared[: rng.choice([0, 16, 47, 150])] + tiny.random_tokens(rng, rng.choice([1, 5, 16, 90]))
        for _ in range(count)
    ]
    prompts[-1] = prompts[0]
    return prompts, [random_params(rng) for _ in prompts]


def random_params(rng):
    return SamplingParams(
        max_tokens=rng.randrange(5, 60),
        min_tokens=rng.choice([0, 4]),
        temperature=rng.choice([0, 0.7, 1.5]),
        top_k=rng.choice([None, 20]),
        top_p=rng.choice([None, 0.8]),
        min_p=rng.choice([None, 0.02]),
        seed=rng.randrange(100),
        n=rng.choice([1, 1, 3]),
        stop=rng.choice([None, ["e ", "th"]]),
        stop_token_ids=rng.choice([None, tiny.random_tokens(rng, 8)]),
        repetition_penalty=rng.choice([None, 1.3]),
        frequency_penalty=rng.choice([0, 0.5]),
        logit_bias=rng.choice([None, {7: 3.0}]),
        logprobs=2,
        prompt_logprobs=rng.choice([None, None, 1]),
    )
