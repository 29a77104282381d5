"""The exactness promise: whatever else is going on, a request gives the bits it gives alone."""

import random

import pytest

import tiny
from checks import SMOLLM, assert_idle, bits, cache_bytes, greedy, record_steps
from warmline import LLM, SamplingParams
from warmline.backends.native import _native
from workloads import ALONE, random_requests


@pytest.mark.parametrize("seed", range(24))
def test_any_setting_equals_each_request_alone(seed, llama, gpt2):
    rng = random.Random(seed)
    model, dtype = rng.choice([llama, gpt2]), rng.choice(["int8", "int4", "bfloat16", "float32"])
    prompts, params = random_requests(rng, 10)
    with LLM(model, dtype=dtype, **ALONE) as llm:
        alone = [bits(llm.generate(*pair)[0]) for pair in zip(prompts, params, strict=True)]
    with LLM(
        model,
        dtype=dtype,
        threads=rng.choice([1, 2, 3, 5]),
        max_num_seqs=rng.choice([2, 7, 64]),
        max_num_batched_tokens=rng.choice([3, 17, 64, 512]),
        num_scheduler_steps=rng.choice([None, 1, 5, 40]),
        kv_cache_memory_bytes=cache_bytes(model, rng.choice([20, 30, 500]), dtype=dtype),
        enable_prefix_caching=rng.random() < 0.8,
    ) as llm:
        for _ in ("cold", "warm"):
            assert [bits(result) for result in llm.generate(prompts, params)] == alone
        assert_idle(llm)


def test_preemption_cache_hits_and_rounds_really_happen(llama):
    prompts = [tiny.random_tokens(random.Random(seed), 40) for seed in range(6)]
    with LLM(llama, **ALONE) as llm:
        alone = llm.generate(prompts, greedy(100, logprobs=1))
    with LLM(llama, kv_cache_memory_bytes=cache_bytes(llama, 24), num_scheduler_steps=8) as llm:
        steps = record_steps(llm)
        crowded = llm.generate(prompts, greedy(100, logprobs=1))
        (warm,) = llm.generate(prompts[-1], greedy(100, logprobs=1))
    assert sum(result.metrics.num_preemptions for result in crowded) > 0
    assert any(len(step.limits) > 1 and step.limits.max() == 8 for step in steps)
    assert warm.num_cached_tokens == 32
    assert [*map(bits, [*crowded, warm])] == [*map(bits, [*alone, alone[-1]])]


@pytest.mark.parametrize("dtype", ["int4", "int8", "bfloat16", "float16", "float32"])
def test_each_instruction_set_equals_the_reference_kernels(
    dtype, family_folder, gpt2, tmp_path, monkeypatch
):
    prompts, params = random_requests(random.Random(0), 6)

    def run(name, model):
        monkeypatch.setenv("WARMLINE_ISA", name)
        # Folders of their own, so that calibration and packing are compared too.
        cache = "int8" if dtype == "int4" else "auto"
        with LLM(model, dtype=dtype, kv_cache_dtype=cache, state_dir=tmp_path / name) as llm:
            assert llm._loaded.plan.rank_plans[0].summary["instruction_set"] == name
            return [bits(result) for result in llm.generate(prompts, params)]

    names = ["gemma4_large", "qwen3_5"]
    names += ["deepseek_v3", "nemotron_h"] if dtype in ("int4", "int8") else []  # for two caches
    for model in (gpt2, *map(family_folder, names)):
        portable = run("portable", model)
        for isa in _native.instruction_sets()[:-1]:
            assert run(isa, model) == portable, isa


def test_real_weights_batched_equal_alone(smollm):
    prompts = ["The capital of France is", "def fibonacci(n):", "Once upon a time " * 40]
    params = SamplingParams(max_tokens=24, seed=1, logprobs=3)
    with LLM(SMOLLM, **ALONE, max_num_batched_tokens=37) as llm:
        alone = llm.generate(prompts, params)
    assert [*map(bits, smollm.generate(prompts, params))] == [*map(bits, alone)]
