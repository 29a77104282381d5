"""The torch backend: on a GPU if there is one, and otherwise on the CPU."""

import random
from array import array
from dataclasses import replace

import pytest
import torch

import tiny
from checks import (
    SMOLLM,
    assert_idle,
    greedy,
    largest_error,
    record_steps,
    reference_model,
)
from drafting import save_head
from serving import MODEL, serving
from tuning import KINDS, reference_adapter, save_adapter
from warmline import LLM, SamplingParams, StructuredOutputsParams
from warmline.backends.torch import batch as batches
from warmline.engine.step import Entry, Step
from warmline.errors import EngineError, LoadError
from workloads import ALONE, random_requests

PROMPT = tiny.random_tokens(random.Random(0), 150)
SCORED = greedy(12, logprobs=5, prompt_logprobs=5)
HAS_GPU = torch.cuda.is_available()


@pytest.fixture
def load(monkeypatch):
    def load(model, **options):
        with monkeypatch.context() as patch:
            patch.setenv("WARMLINE_BACKEND", "torch")
            small = {
                "dtype": "float32",
                "max_num_batched_tokens": 64,
                "kv_cache_memory_bytes": 2 * 10**7,
            }
            return LLM(model, device="cuda" if HAS_GPU else "cpu", **small | options)

    return load


def assert_alike(results, expected):
    for result, other in zip(results, expected, strict=True):
        for ours, theirs in zip(result.outputs, other.outputs, strict=True):
            assert (ours.token_ids, ours.finish_reason) == (theirs.token_ids, theirs.finish_reason)
            for token, a, b in zip(ours.token_ids, ours.logprobs, theirs.logprobs, strict=True):
                assert abs(a[token].logprob - b[token].logprob) < 2e-3


def test_each_family_equals_transformers(family, load):
    with load(family) as llm:
        (result,) = llm.generate(PROMPT, SCORED)
    assert largest_error(result, reference_model(family)) < 2e-3


@pytest.mark.skipif(HAS_GPU, reason="the GPU's run downloads nothing")
@pytest.mark.parametrize("model", [SMOLLM, "distilbert/distilgpt2"])
def test_real_weights_equal_transformers(model, load):
    with load(model) as llm:
        (result,) = llm.generate("The engine was quiet, and the night was long. " * 7, SCORED)
    assert largest_error(result, reference_model(model)) < 2e-3


def test_each_family_with_every_feature_samples_as_the_native_backend(family, load, tmp_path):
    prompts, params = random_requests(random.Random(1), 5)
    params = [replace(each, max_tokens=min(each.max_tokens, 18)) for each in params]
    params[1] = replace(params[1], structured_outputs=StructuredOutputsParams(regex="[a-f ]{30}"))
    save_adapter(family, tmp_path / "a", target_modules=r".*self_attn\.o(ut)?_proj|.*mixer\.o_proj")
    names, shared = (
        [None, "a", "a", None, None],
        {"lora_modules": {"a": tmp_path / "a"}, "state_dir": tmp_path},
    )
    with LLM(family, dtype="float32", **shared, **ALONE) as llm:
        expected = llm.generate(prompts, params, names)
    for options in (
        {"num_scheduler_steps": 4},
        {"speculative_model": family, "num_speculative_tokens": 3},
    ):
        with load(family, **shared, **options) as llm:
            assert_alike(results := llm.generate(prompts, params, names), expected)
            assert_idle(llm)
    assert any(result.num_cached_tokens for result in results)  # from disk
    assert sum(result.metrics.num_accepted_tokens for result in results)


@pytest.mark.parametrize(
    "kind", ["dora", "dora on the embedding", "saved modules", "gpt2 saved weights"]
)
def test_adapters_equal_peft(kind, load, request, tmp_path):
    model = request.getfixturevalue(KINDS[kind][0])
    save_adapter(model, tmp_path, **KINDS[kind][1])
    with load(model, lora_modules={"a": tmp_path}) as llm:
        tuned, base = llm.generate([PROMPT[:30]] * 2, SCORED, ["a", None])
    assert largest_error(tuned, reference_adapter(model, tmp_path)) < 2e-3
    assert largest_error(base, reference_model(model)) < 2e-3


@pytest.mark.parametrize("kind", ["eagle3", "eagle", "medusa", "mlp_speculator"])
def test_heads_draft_as_on_the_native_backend(kind, load, llama, tmp_path):
    save_head(llama, kind, tmp_path)
    options, drafted = (
        {"speculative_model": tmp_path, "num_speculative_tokens": 3, "dtype": "float32"},
        [],
    )
    for make in (LLM, load):
        with make(llama, **options) as llm:
            steps = record_steps(llm)
            llm.generate(PROMPT[:40], greedy(10))
        drafted.append([step.tokens.values.tolist() for step in steps if step.drafts.any()])
    assert drafted[0] == drafted[1] != []


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="ranks need a GPU each")
@pytest.mark.parametrize("name", ["phi3", "qwen3_5_moe"])
def test_ranks_agree_with_one(name, load, family_folder, tmp_path):
    results = []
    for ranks in (2, 1):
        with load(family_folder(name), tensor_parallel_size=ranks, state_dir=tmp_path) as llm:
            results.append(llm.generate(PROMPT, SamplingParams(max_tokens=10, seed=0, logprobs=1)))
    assert_alike(*results)
    assert results[1][0].num_cached_tokens == 144


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8"])
def test_narrow_weights_stay_near_float32(dtype, load, llama):
    with load(llama, dtype=dtype, keep_in_fp32=["lm_head"]) as llm:
        (result,) = llm.generate(PROMPT[:40], SCORED)
        assert set(llm.precision_plan.values()) == {dtype, "float32"}
    assert 0 < largest_error(result, reference_model(llama)) < 0.3


def test_preemption_changes_nothing(load, llama, monkeypatch):
    prompts = [PROMPT[start : start + 30] for start in range(4)]
    with LLM(llama, dtype="float32") as llm:
        expected = llm.generate(prompts, greedy(40, logprobs=0))
    with load(llama, kv_cache_memory_bytes=10 * 2 * 2 * 2 * 16 * 20 * 4) as llm:
        assert_alike(results := llm.generate(prompts, greedy(40, logprobs=0)), expected)
    assert any(result.metrics.num_preemptions for result in results)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_padding_rows_have_no_adapter_and_write_no_live_block(name, load, family_folder):
    with load(family_folder(name)) as llm:
        backend = llm._loaded.engine.backend
        before = [blocks[:-1].clone() for blocks in backend._caches[0].blocks]
        entry = Entry(array("i", PROMPT[:5]), [[3], [2], [2]], 0, 5)
        backend.submit(Step.of([entry]))
        backend.result()
        changed = [
            (a[:-1] != b).any(1).nonzero().tolist()
            for a, b in zip(backend._caches[0].blocks, before, strict=True)
            if a.numel()
        ]
        batch = backend._rounds._batch
        batch.load(Step.of([entry._replace(adapter_slot=4)]), [0])
        assert batch.rows(8).slot.tolist() == [4] * 5 + [-1] * 3
    assert changed == [[[3]], [[2]]]


def test_every_step_is_one_that_warm_up_captured(load, llama):
    with load(llama, max_num_batched_tokens=50, num_scheduler_steps=3) as llm:
        backend, captured, used = llm._loaded.engine.backend, set(), set()
        backend._graphs.capture = lambda key, work: (captured.add(key), work())
        backend._rounds.capture()
        run = backend._graphs.run
        backend._graphs.run = lambda key, work: (used.add(key), run(key, work))
        llm.generate(*random_requests(random.Random(2), 8))
    assert len(used) > 8
    assert used <= captured
    assert batches.buckets(50) == [1, 2, 4, 8, 16, 32, 50]


def test_logits_that_are_not_finite_fail_the_request(load, llama):
    with load(llama) as llm:
        llm._loaded.engine.backend._rounds._programs[0]._weights["model.norm"].values[0] = torch.nan
        with pytest.raises(EngineError, match="not finite"):
            llm.generate(PROMPT[:5])


@pytest.mark.parametrize("is_sticky", [False, True])
def test_a_device_fault_fails_the_health_check(is_sticky, llama, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setenv("WARMLINE_BACKEND", "torch")
    body = {"model": MODEL, "prompt": PROMPT[:5], "max_tokens": 2}
    with serving(llama, kv_cache_memory_bytes=10**6) as server:
        backend = server._loaded.engine.backend
        with monkeypatch.context() as gpu:
            gpu.setattr(backend, "_device", torch.device("cuda"))
            gpu.setattr(backend._rounds, "launch", fail)
            gpu.setattr(torch.cuda, "set_device", lambda device: None)
            gpu.setattr(torch.cuda, "synchronize", fail if is_sticky else lambda device: None)
            assert server.http.post("/v1/completions", json=body).is_server_error
        later = server.http.post("/v1/completions", json=body)
        assert later.is_server_error == is_sticky
        assert server.http.get("/health").status_code == (503 if is_sticky else 200)


def test_what_cannot_run_is_refused_with_its_cause(llama, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(LoadError, match=r"no GPU|CPUs only"):
        LLM(llama, device="cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda card: (10**8, 10**9))
    with pytest.raises(LoadError, match=r"needs 1\.\d\d GB .* only 100\.0 MB is free"):
        LLM(llama, device="cuda")
    with pytest.raises(LoadError, match="2 ranks need a GPU each"):
        LLM(llama, device="cuda", tensor_parallel_size=2)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(LoadError, match=r"margin 2\.50 GB"):  # with a rank's context and NCCL
        LLM(llama, device="cuda", tensor_parallel_size=2)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(LoadError, match="needs a C compiler"):
        LLM(llama, device="cuda")
    monkeypatch.setattr("warmline.errors.find_spec", {"torch": True}.get)
    with pytest.raises(LoadError, match=r"needs triton: .* pip install '\.\[torch\]'"):
        LLM(llama, device="cuda")
    monkeypatch.setattr("warmline.errors.find_spec", lambda module: None)
    with pytest.raises(LoadError, match=r"pip install '\.\[torch\]'"):
        LLM(llama, device="cuda")
