"""Each Triton kernel against its reference kernel on real steps, and compiled for GPUs."""

import random
from collections import Counter
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

import tiny
from triton_compiling import Launches, assert_compile_and_fit
from tuning import STACKS, is_mixture, save_adapter
from warmline import LLM, SamplingParams
from warmline.backends.torch import reference_kernels

NAMES = (
    "norm",
    "rope_and_store",
    "paged_attention",
    "delta_rule",
    "int8_linear",
    "experts",
    "add_lora",
    "exponential_race",
)
HAS_GPU = torch.cuda.is_available()
kernels = pytest.importorskip("warmline.backends.torch.kernels")

CASES = [("gemma4_small", "float32"), ("qwen3_5_moe", "int8"), ("gpt2", "float32")]


def run_steps(monkeypatch, model, tmp_path, stand_in, **options):
    monkeypatch.setenv("WARMLINE_BACKEND", "torch")
    monkeypatch.setattr("warmline.backends.torch.backend.kernels_for", lambda device: stand_in)
    monkeypatch.setattr("warmline.backends.torch.rounds.Rounds.capture", lambda self: None)
    for name, rank in (("a", 3), ("b", 21)):
        save_adapter(
            model,
            tmp_path / name,
            r=rank,
            use_dora=name == "b",
            target_modules=r".*\.(o_proj|c_fc)",
            target_parameters=STACKS if name == "a" and is_mixture(model) else None,
        )
    adapters = {name: tmp_path / name for name in "ab"}
    prompts = [tiny.random_tokens(random.Random(length), length) for length in (47, 3, 1)]
    small = {
        "max_num_batched_tokens": 32,
        "max_num_seqs": 3,
        "kv_cache_memory_bytes": 10**7,
        "speculative_model": "none",
    }
    with LLM(
        model, device="cuda" if HAS_GPU else "cpu", lora_modules=adapters, **small | options
    ) as llm:
        llm.generate(
            prompts, SamplingParams(max_tokens=3, seed=-5, ignore_eos=True), ["a", "b", None]
        )


def compared(name, *arguments):
    def results(function, arguments):
        returned = function(*arguments)
        # Also what it writes in place, but for the cache's spare block.
        written = [x[:-1] if x.ndim > 2 else x for x in arguments if torch.is_tensor(x)]
        return returned, written

    copies = [x.clone() if torch.is_tensor(x) else x for x in arguments]
    ours, theirs = (
        results(getattr(kernels, name), copies),
        results(getattr(reference_kernels, name), arguments),
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    return theirs[0]


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_each_kernel_equals_its_reference(name, dtype, family_folder, gpt2, tmp_path, monkeypatch):
    calls = Counter()

    def checked(name, *arguments):
        calls[name] += 1
        if calls[name] > 12 and name in ("norm", "int8_linear", "add_lora", "experts"):
            return getattr(reference_kernels, name)(*arguments)  # the interpreter is slow
        return compared(name, *arguments)

    stand_in = SimpleNamespace(**{name: partial(checked, name) for name in NAMES})
    model = gpt2 if name == "gpt2" else family_folder(name)
    run_steps(monkeypatch, model, tmp_path, stand_in, dtype=dtype, kv_cache_dtype="float32")
    assert set(calls) >= set(NAMES) - (
        {"delta_rule", "int8_linear", "experts"} if dtype != "int8" else set()
    )


@pytest.mark.parametrize(
    ("name", "kernel"), [("deepseek_v3", "latent_attention"), ("nemotron_h", "delta_rule")]
)
def test_a_familys_own_kernel_does_too(name, kernel, family_folder, tmp_path, monkeypatch):
    checked = Mock(side_effect=partial(compared, kernel))
    stand_in = SimpleNamespace(**vars(reference_kernels) | {kernel: checked})
    run_steps(monkeypatch, family_folder(name), tmp_path, stand_in, dtype="float32")
    assert checked.called


def test_each_kernel_compiles_for_sm_80_and_sm_90(family_folder, tmp_path, monkeypatch):
    def both(name, *arguments):
        copies = [x.clone() if torch.is_tensor(x) else x for x in arguments]
        if name == "int8_linear":  # as on a GPU
            copies[0] = copies[0].bfloat16()
        getattr(kernels, name)(*copies)
        return getattr(reference_kernels, name)(*arguments)

    names = [name for name in NAMES if name != "add_lora"] + ["lora_shrink", "lora_expand"]
    monkeypatch.setattr(kernels, "sources", launches := Launches(kernels.sources))
    stand_in = SimpleNamespace(**{name: partial(both, name) for name in NAMES})
    for name, dtype in CASES[:2]:
        run_steps(monkeypatch, family_folder(name), tmp_path / name, stand_in, dtype=dtype)
    by_types = {(each[0], *each[1].values()): each for each in launches.seen.values()}
    assert {key[0] for key in by_types} == set(names)
    assert_compile_and_fit(by_types.values(), (80, 90), tmp_path)
