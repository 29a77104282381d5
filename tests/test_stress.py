"""Random arrivals and cancels, in a cache small enough to evict and preempt, on passing state."""

import random

import tiny
from checks import assert_idle, bits, greedy
from warmline import LLM
from warmline.loading import Blueprint
from warmline.options import Options
from workloads import ALONE, random_requests

NAMES = ["qwen3_5", "gemma3", "mistral", "gemma4_small", "qwen3_5"]


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("stress_seeds")))


def test_each_result_equals_the_request_alone(seed, family_folder, tmp_path):
    rng, model = random.Random(seed), family_folder(NAMES[seed % len(NAMES)])
    prompts, params = random_requests(rng, 7)
    with LLM(model, **ALONE) as llm:
        replies = [result.outputs[0].token_ids for result in llm.generate(prompts, params)]
        prompts += [
            prompt + reply[: rng.choice([3, 99])] + tiny.random_tokens(rng, rng.choice([1, 20]))
            for prompt, reply in zip(prompts, replies, strict=True)
        ]
        alone = [*map(bits, llm.generate(prompts, params * 2))]

    options = {
        "max_num_batched_tokens": rng.choice([3, 17, 64, 512]),
        "max_num_seqs": rng.choice([2, 8, 64]),
        "num_scheduler_steps": rng.choice([None, 1, 8, 40]),
        "speculative_model": rng.choice(["none", "ngram", model, family_folder("qwen3_5")]),
        "num_speculative_tokens": rng.choice([None, 3, 20]),
        "disk_cache_bytes": rng.choice([0, 400_000, 10**9]),
        "state_dir": tmp_path,
    }
    plan = Blueprint(model, Options(**options)).memory
    size = rng.choice([2, 3]) * max(24 * plan.block, 6 * plan.passing_block)
    for _ in ("cold", "restarted"):
        with LLM(model, kv_cache_memory_bytes=size, **options) as llm:
            for first in (0, 7):
                doomed = llm.stream(rng.choice(prompts), greedy(30))
                next(doomed)
                chosen = slice(first, first + 7)
                requests = llm._requests(prompts[chosen], params, None)
                results = llm._service.run(requests)
                by_id = {(result := next(results)).request_id: result}
                doomed.close()
                by_id |= {result.request_id: result for result in results}
                assert [bits(by_id[request.id]) for request in requests] == alone[chosen]
            assert_idle(llm)
