"""Pre-quantised safetensors: decoded exactly, and refused by name where they can't be."""

import functools
import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import prequantized
import tiny
from checks import divergence, exact_table, greedy, largest_error, prompt_table, reference_model
from prequantized import CASES, F8, W4, assert_decodes_exactly, compressed, gptq_config, save_pair
from warmline import LLM
from warmline.errors import LoadError
from warmline.weights.sources.safetensors import list_tensors

PROMPT = tiny.random_tokens(random.Random(0), 40)
SCORED = greedy(4, logprobs=5, prompt_logprobs=5)
DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    source = tiny.save_llama(tmp_path_factory.mktemp("float"), **prequantized.SIZES)
    return functools.cache(
        lambda case: save_pair(source, tmp_path_factory.mktemp("pair"), *CASES[case][:2])
    )


@pytest.mark.parametrize("case", CASES)
def test_each_layout_decodes_exactly_and_equals_transformers(case, pair):
    stored, decoded = pair(case)
    assert assert_decodes_exactly(stored, decoded) == CASES[case][2]
    with LLM(stored, dtype="float32", threads=1) as llm:
        (result,) = llm.generate(PROMPT, SCORED)
    assert largest_error(result, reference_model(decoded)) < 5e-3


def test_mxfp4_experts_decode_exactly_and_run_as_stored(tmp_path):
    stored, decoded = prequantized.save_gpt_oss_pair(tmp_path)
    assert assert_decodes_exactly(stored, decoded) == {"mxfp4"}
    with LLM(stored, threads=1) as llm:
        assert "mxfp4" in llm.precision_plan.values()
        found = prompt_table(llm, PROMPT)
    assert divergence(exact_table(reference_model(decoded), PROMPT), found) < 2e-3


def test_a_quantiser_undoes_gpt2s_transposition(tmp_path):
    def pack(module, weight):
        tensors, decoded = prequantized.gptq(module, weight.T)
        return tensors, decoded.T

    source = tiny.save_gpt2(tmp_path / "float", n_embd=96)
    assert assert_decodes_exactly(*save_pair(source, tmp_path, gptq_config(), pack))


@pytest.mark.parametrize(
    ("case", "file", "fields"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ("w4a16", "config.json", {"compression_config": CASES["w4a16"][0]}),
    ],
)
def test_settings_are_found_where_older_quantisers_left_them(case, file, fields, pair, tmp_path):
    stored = shutil.copytree(pair(case)[0], tmp_path / "model")
    tiny.edit_json(stored / "config.json", quantization_config=None)
    with pytest.raises(LoadError, match="no quantization_config"):
        LLM(stored)
    old = json.loads((stored / file).read_text()) if (stored / file).exists() else {}
    (stored / file).write_text(json.dumps(old | fields))
    assert assert_decodes_exactly(stored, pair(case)[1])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes.*awq"),
        ({"quant_method": "modelopt"}, "modelopt"),
        ({"bits": 4}, "lacks quant_method"),
        ("awq", "must be an object"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "llm-awq"),
        (gptq_config(checkpoint_format="marlin"), "marlin"),
        (gptq_config(is_marlin_format=True), "is_marlin_format"),
        (gptq_config(rotation="hadamard"), "rotation"),
        (gptq_config(pack_dtype="int16"), "int16"),
        (gptq_config(group_size=0), "group_size"),
        (gptq_config(dynamic={".*up_proj": {"bits": 5}}), "up_proj has bits = 5"),
        (gptq_config(quant_method="auto-round", packing_format="auto_round:fp8"), "packing_format"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "semantics"),
        (compressed(("nvfp4-pack-quantized", W4)), "nvfp4"),
        (compressed(("marlin-24", W4)), "marlin-24"),
        (compressed(("dense", W4)), "dense"),
        (compressed(("float-quantized", F8 | {"symmetric": False})), "symmetric"),
        (
            compressed(("pack-quantized", W4), transform_config={"config_groups": {"u": {}}}),
            "transform",
        ),
        (
            compressed(("pack-quantized", W4), sparsity_config={"format": "sparse-24-bitmask"}),
            "sparsity",
        ),
    ],
)
def test_what_is_not_implemented_is_refused_without_weights(settings, cause, folder):
    (folder / "model.safetensors").write_bytes(b"never read")
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    with pytest.raises(LoadError, match=cause):
        LLM(folder)


def test_mlx_is_refused_by_name(folder):
    settings = {"group_size": 64, "bits": 4}
    tiny.edit_json(folder / "config.json", quantization=settings, quantization_config=settings)
    with pytest.raises(LoadError, match="MLX"):
        LLM(folder)


def test_a_scheme_for_the_kv_cache_alone_changes_nothing(folder, llama):
    settings = compressed(format="dense", kv_cache_scheme=F8 | {"strategy": "tensor"})
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    edit_tensor(folder, "model.layers.0.self_attn.k_scale", lambda absent: torch.ones(1))
    assert assert_decodes_exactly(folder, llama) == set()


def edit_tensor(folder, name, change):
    tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    tensors[name] = change(tensors.get(name))
    kept = {key: value.contiguous() for key, value in tensors.items() if value is not None}
    save_file(kept, folder / "model.safetensors")


def with_first(value):
    def change(tensor):
        (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).view(-1)[0] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("case", "role", "change", "cause"),
    [
        ("awq", "scales", lambda tensor: None, "is missing"),
        ("awq", "qweight", lambda tensor: None, "is missing"),
        ("awq", "qzeros", lambda tensor: tensor[:-1], "shape"),
        ("awq", "qweight", lambda tensor: tensor.T, "shape"),
        ("gptq", "qweight", torch.Tensor.float, "F32"),
        ("gptq", "scales", with_first(torch.inf), "not finite"),
        ("gptq", "qzeros", with_first(0), "symmetric"),
        ("gptq act-order", "g_idx", lambda tensor: None, "is missing"),
        ("gptq act-order", "g_idx", with_first(3), "out of range"),
        ("gptq act-order", "g_idx", with_first(-1), "out of range"),
        ("gptq act-order", "g_idx", torch.zeros_like, "uneven"),
        ("w4a16 asymmetric act-order", "weight_zero_point", lambda tensor: None, "is missing"),
        ("w4a16 asymmetric act-order", "weight_g_idx", lambda tensor: None, "is missing"),
        ("w8a8", "weight_scale", lambda tensor: None, "is missing"),
        ("w8a8", "weight", torch.Tensor.float, "F32"),
        ("block fp8", "weight_scale_inv", lambda tensor: None, "is missing"),
        ("block fp8", "weight_scale_inv", lambda tensor: tensor.T, "shape"),
        ("block fp8", "weight", with_first(0x7F), "not finite"),
        ("block fp8", "weight", with_first(0xFF), "not finite"),
    ],
)
def test_a_damaged_tensor_is_named(case, role, change, cause, pair, tmp_path):
    stored = shutil.copytree(pair(case)[0], tmp_path / "model")
    edit_tensor(stored, f"{DOWN}.{role}", change)
    with pytest.raises(LoadError, match=rf"{DOWN}\.{role} .*{cause}"):
        LLM(stored, threads=1)


def test_a_file_that_changes_is_not_read_at_its_old_offsets(folder):
    tensor = list_tensors(folder / "model.safetensors")[f"{DOWN}.weight"]
    edit_tensor(folder, "lm_head.weight", lambda tensor: None)
    with pytest.raises(LoadError, match="has changed"):
        tensor.read()
