import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tiny
from checks import SMOLLM, bits, greedy
from warmline import LLM, InputError, LoadError, models
from warmline.backends.native import packer
from warmline.runtime.loader import ModelPlan
from warmline.runtime.options import Options

DOWN = "model.layers.0.mlp.down_proj"


def answer(model, **options):
    with LLM(model, **options) as llm:
        return bits(llm.generate("Hello", greedy(8, logprobs=1))[0])


def edit_tensor(folder, name, change):
    tensors = load_file(folder / "model.safetensors")
    tensors[name] = change(tensors[name])
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model_type": "mamba"}, "mamba.*nearest is llama.*gpt2"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq.*awq"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"hidden_size": "72"}, "hidden_size"),
        ({"hidden_act": "mish"}, "mish"),
        ({"rope_scaling": {"type": "spiral"}}, "spiral"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_hidden_layers": 3}, "layers.2.* is missing"),
        ({"intermediate_size": 151}, r"shape \[150, 72\]"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(folder, fields, cause):
    tiny.edit_json(folder / "config.json", **fields)
    with pytest.raises(LoadError, match=cause):
        LLM(folder)


@pytest.mark.parametrize(
    ("change", "dtype", "cause"),
    [
        (lambda weight: None, "int8", "is missing"),
        (lambda weight: weight[:-1], "int8", "shape"),
        (lambda weight: weight.astype(np.int8), "int8", "pre-quantised"),
        (lambda weight: weight * np.nan, "int8", "not finite"),
        (lambda weight: weight * 1e7, "float16", "keep_in_fp32"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(folder, change, dtype, cause):
    edit_tensor(folder, f"{DOWN}.weight", change)
    with pytest.raises(LoadError, match=f"{DOWN}.*{cause}"):
        LLM(folder, dtype=dtype)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_truncated_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    with pytest.raises(LoadError, match=name):
        LLM(folder)


@pytest.mark.parametrize(("name", "cause"), [("pytorch_model.bin", "Pickled"), ("q4.gguf", "GGUF")])
def test_other_formats_are_refused(folder, name, cause):
    (folder / "model.safetensors").rename(folder / name)
    with pytest.raises(LoadError, match=cause):
        LLM(folder)


def test_configs_saved_by_windows_editors(folder, llama):
    for file in folder.glob("*.json"):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert answer(folder) == answer(llama)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dtype": "int3"}, "dtype"),
        ({"threads": 0}, "threads"),
        ({"max_model_len": 513}, "512 positions"),
        ({"kv_cache_memory_bytes": 10}, "one block"),
        ({"kv_cache_memory_bytes": 2**49}, "is free"),
        ({"max_len": 5}, "unknown option 'max_len'"),
        ({"keep_in_fp32": True}, "list of module patterns"),
        ({"state_dir": 5}, "state_dir must be text"),
        ({"speculative_model": "none", "speculative_config": {"method": "ngram"}}, "disagree"),
        ({"keep_in_fp32": ["proj"]}, "'proj' matches no module"),
        ({"precision": {"model.norm": "int8"}}, "always float32"),
    ],
)
def test_bad_options_are_refused(llama, options, cause):
    with pytest.raises(InputError, match=cause):
        LLM(llama, **options)


def test_a_model_too_big_for_memory_is_refused_before_allocating(folder):
    tiny.edit_json(folder / "config.json", hidden_size=2**20, intermediate_size=2**22)
    with pytest.raises(LoadError, match=r"needs .* GB.*smaller model"):
        LLM(folder, load_format="dummy")


def test_dummy_weights_need_only_the_config(llama, tmp_path):
    (tmp_path / "config.json").write_text((llama / "config.json").read_text())
    with LLM(tmp_path, load_format="dummy") as llm:
        assert len(llm.generate([1, 2], greedy(5))[0].outputs[0].token_ids) == 5
        with pytest.raises(InputError, match="only token ids"):
            llm.generate("text")


def test_a_cached_hub_id_loads_offline_and_without_torch(smollm):
    code = f"import sys, warmline; warmline.LLM({SMOLLM!r}); assert 'torch' not in sys.modules"
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True
    )


def test_precision_rules(llama):
    precision = {"mlp": "bfloat16", "layers.1.*.up_proj": "int8", "k_proj": "float16"}
    with LLM(llama, precision=precision, keep_in_fp32=["layers.0.mlp.down_proj"]) as llm:
        plan = llm.precision_plan
        mixed = llm.generate("Hello", greedy(1, logprobs=-1))[0].outputs[0].logprobs[0]
    with LLM(llama, dtype="float32") as llm:
        exact = llm.generate("Hello", greedy(1, logprobs=-1))[0].outputs[0].logprobs[0]
    assert 0 < max(abs(mixed[token].logprob - exact[token].logprob) for token in exact) < 0.3
    assert plan[DOWN] == plan["model.norm"] == "float32"
    assert plan["model.layers.1.mlp.down_proj"] == "bfloat16"
    assert plan["model.layers.1.mlp.up_proj"] == plan["lm_head"] == "int8"
    assert plan["model.layers.0.self_attn.k_proj"] == "float16"
    with pytest.raises(TypeError):
        plan[DOWN] = "int8"


def test_int4_spares_the_outer_layers_of_a_deep_model():
    plan = ModelPlan(SMOLLM, Options(dtype="int4")).precision
    downs = [plan[f"model.layers.{layer}.mlp.down_proj"] for layer in range(30)]
    assert downs == ["int8", *["int4"] * 28, "int8"]


def test_int4_spares_the_head_and_the_values_unless_asked(llama):
    with LLM(llama, dtype="int4", precision={"layers.1.*.v_proj": "int4"}) as llm:
        plan = llm.precision_plan
    assert plan["lm_head"] == plan["model.layers.0.self_attn.v_proj"] == "int8"
    assert plan[DOWN] == plan["model.layers.1.self_attn.v_proj"] == "int4"


@pytest.mark.parametrize("order", [1, -1])
def test_a_familys_float32_list_is_extended_for_one_model_only(llama, order, monkeypatch):
    family = replace(models.FAMILIES["llama"], keep_in_fp32=("lm_head",))
    monkeypatch.setattr(models, "FAMILIES", {"llama": family})
    loaded = [LLM(llama, keep_in_fp32=extra) for extra in (["down_proj"], [])[::order]]
    extended, plain = (llm.precision_plan for llm in loaded[::order])
    assert (extended["lm_head"], extended[DOWN]) == ("float32", "float32")
    assert (plain["lm_head"], plain[DOWN]) == ("float32", "int8")


def test_packed_weights_are_reused_but_never_misread(folder, tmp_path, monkeypatch):
    state = tmp_path / "state"
    expected = answer(folder, state_dir=state)
    files = set(state.rglob("*.packed"))  # the calibration, and the weights
    file = max(files, key=lambda file: file.stat().st_size)
    whole = file.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(packer, "pack", None)
        assert answer(folder, state_dir=state) == expected

    for damaged in (b"", whole[:-1], whole[:5000] + bytes([whole[5000] ^ 1]) + whole[5001:]):
        file.write_bytes(damaged)
        assert answer(folder, state_dir=state) == expected
        assert file.read_bytes() == whole

    edit_tensor(folder, f"{DOWN}.weight", np.negative)
    assert answer(folder, state_dir=state) != expected
    assert set(state.rglob("*.packed")) == files


def test_a_state_folder_that_cannot_be_written_costs_only_time(llama, tmp_path, caplog):
    (tmp_path / "file").touch()
    assert answer(llama, state_dir=tmp_path / "file") == answer(llama)
    assert "can't be kept" in caplog.text
