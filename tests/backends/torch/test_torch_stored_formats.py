"""Quantised checkpoints on the torch backend, which keeps them quantised."""

import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import prequantized
import tiny
from checks import greedy, largest_error, reference_model
from families import save_family
from gguf_files import Contents
from stored_matrices import FORMATS, as_matrix, random_rows
from tuning import reference_adapter, save_adapter
from warmline import LLM
from warmline.backends.torch import reference_kernels
from warmline.backends.torch.stored_formats import block_bytes_on_device
from warmline.weights.formats.ggml import GGML_FORMATS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPT = tiny.random_tokens(random.Random(0), 20)
SCORED = greedy(3, logprobs=5, prompt_logprobs=5)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_decodes_exactly(name):
    rows = random_rows(FORMATS[name], 20, 768)
    decoded = as_matrix(FORMATS[name], rows, device=DEVICE).decode(0)
    np.testing.assert_array_equal(decoded.cpu(), FORMATS[name].decode(rows))


def test_each_format_stays_near_its_stored_size():
    growth = {f.name: block_bytes_on_device(f) / f.block_bytes for f in GGML_FORMATS.values()}
    assert max(growth.values()) < 1.23
    assert max(growth[name] for name in ("q4_0", "q8_0", "q3_k", "q4_k", "q5_k", "q6_k")) < 1.04


@pytest.mark.parametrize("name", FORMATS)
def test_the_triton_kernel_equals_its_reference(name):
    kernels, format = pytest.importorskip("warmline.backends.torch.kernels"), FORMATS[name]
    torch.manual_seed(0)
    inputs = format.block_inputs * (1 if format.block_inputs == 256 else 3)
    rows = random_rows(format, 2 * 20, inputs)
    orders = torch.rand((2, inputs), device=DEVICE).argsort().int()
    x, chosen = torch.randn((2, 2, inputs), device=DEVICE), orders[:, :2].long().argsort()
    cases = [(x[0], as_matrix(format, rows[:20], device=DEVICE))]
    if name in ("q4_k", "uint4_g128"):
        cases += [
            (x[0].repeat(35, 1), as_matrix(format, rows, 1, orders[:1], DEVICE)),
            (x, as_matrix(format, rows, 2, orders, DEVICE), chosen),
        ]
    for case in cases:
        expected = reference_kernels.quantized_linear(*case)
        torch.testing.assert_close(kernels.quantized_linear(*case), expected, atol=1e-3, rtol=1e-4)


def assert_runs_as_stored(model, decoded, formats, monkeypatch, tmp_path, **options):
    """With and without an adapter that was made for the float model, against transformers."""
    adapter, targets = tmp_path / "a", ["embed_tokens", "q_proj", "o_proj"]
    save_adapter(decoded, adapter, target_modules=targets, r=4, lora_alpha=4)
    # Beside quantised weights, an adapter's matrices are held in bfloat16.
    file = adapter / "adapter_model.safetensors"
    rounded = {k: x.bfloat16().float() for k, x in load_file(file).items() if "lora_" in k}
    save_file(rounded, file)
    monkeypatch.setenv("WARMLINE_BACKEND", "torch")
    options |= {"kv_cache_dtype": "float32", "kv_cache_memory_bytes": 10**6, "threads": 1}
    with LLM(model, lora_modules={"a": adapter}, keep_in_fp32=["1.mlp"], **options) as llm:
        base, tuned = llm.generate([PROMPT] * 2, SCORED, [None, "a"])
        plan, planned = llm.precision_plan, llm._loaded.plan.memory.weights
    assert formats <= set(plan.values())
    assert {dtype for name, dtype in plan.items() if ".1.mlp." in name} == {"float32"}
    assert largest_error(base, reference_model(decoded)) < 2e-3
    assert largest_error(tuned, reference_adapter(decoded, adapter)) < 2e-3
    return planned


@pytest.mark.parametrize(("name", "ranks"), [("qwen3_5_moe", 1), ("llama", 2)])
def test_a_gguf_runs_as_stored(name, ranks, monkeypatch, tmp_path):
    contents = Contents(save_family(name, tmp_path / "float", **prequantized.SIZES))
    file = contents.write(tmp_path / "model.gguf", "Q5_1")
    decoded = contents.save_decoded(tmp_path / "decoded", "Q5_1")
    planned = assert_runs_as_stored(
        file, decoded, {"q5_1"}, monkeypatch, tmp_path, tensor_parallel_size=ranks
    )
    assert planned < (decoded / "model.safetensors").stat().st_size * ranks * 0.6


@pytest.mark.parametrize(
    ("name", "case"), [("llama", "mixed groups"), ("qwen3_moe", "w4a16 asymmetric act-order")]
)
def test_pre_quantised_safetensors_run_as_stored(name, case, monkeypatch, tmp_path):
    sizes = prequantized.SIZES | ({"moe_intermediate_size": 64} if "moe" in name else {})
    config, pack, formats = prequantized.CASES[case]
    source = save_family(name, tmp_path / "float", **sizes)
    stored, decoded = prequantized.save_pair(source, tmp_path, config, pack)
    assert_runs_as_stored(stored, decoded, formats, monkeypatch, tmp_path)


def test_mxfp4_experts_run_as_stored(monkeypatch, tmp_path):
    stored, decoded = prequantized.save_gpt_oss_pair(tmp_path)
    assert_runs_as_stored(stored, decoded, {"mxfp4"}, monkeypatch, tmp_path)
