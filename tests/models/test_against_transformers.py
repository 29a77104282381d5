import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import tiny
from checks import (
    SMOLLM,
    as_q8_0,
    divergence,
    exact_table,
    greedy,
    largest_error,
    prompt_table,
    reference_model,
    table,
)
from warmline import LLM
from warmline.runtime.loader import ModelPlan
from warmline.runtime.options import Options

TOLERANCE = 2e-3
LICENCE = (Path(__file__).parents[2] / "LICENSE").read_text()
ORIGINAL = {"original_max_position_embeddings": 64}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1 + i / 10 for i in range(10)],
    "long_factor": [2.0 + i for i in range(10)],
    **ORIGINAL,
}
ROPES = {
    "default": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 4.0},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        **ORIGINAL,
    },
    "yarn": {"rope_type": "yarn", "factor": 8.0, **ORIGINAL},
    "yarn tuned": {
        "rope_type": "yarn",
        "factor": 8.0,
        "beta_fast": 8,
        "beta_slow": 2,
        "truncate": False,
        "mscale": 1.0,
        "mscale_all_dim": 0.5,
        **ORIGINAL,
    },
    "longrope": LONGROPE,
    "proportional": {"rope_type": "proportional", "partial_rotary_factor": 0.5},
}


def error_of(model, length=300, new_tokens=4, reference=None, **options):
    prompt = tiny.random_tokens(random.Random(0), length)
    with LLM(model, **{"dtype": "float32", "max_num_batched_tokens": 100} | options) as llm:
        (result,) = llm.generate(prompt, greedy(new_tokens, logprobs=20, prompt_logprobs=20))
    return largest_error(result, reference_model(reference or model))


@pytest.mark.parametrize("model", [SMOLLM, "distilbert/distilgpt2"])
def test_real_weights(model):
    with LLM(model, dtype="float32") as llm:
        text = " ".join(LICENCE.split()[:500])
        (result,) = llm.generate(text, greedy(16, logprobs=20, prompt_logprobs=20))
    assert len(result.prompt_token_ids) > 512
    assert largest_error(result, reference_model(model)) < TOLERANCE


def test_quantised_weights_on_real_text(smollm):
    tokens = smollm._loaded.encode(" ".join(LICENCE.split()[:60]))
    exact, q8_0 = (
        exact_table(wrap(reference_model(SMOLLM)), tokens) for wrap in (lambda m: m, as_q8_0)
    )
    assert divergence(exact, prompt_table(smollm, tokens)) < divergence(exact, q8_0)
    with LLM(SMOLLM, dtype="int4", kv_cache_dtype="int8") as llm:
        q4_0 = exact_table(as_q8_0(reference_model(SMOLLM), weight_bits=4), tokens)
        assert divergence(exact, prompt_table(llm, tokens)) < divergence(exact, q4_0)
        assert llm._loaded.plan.memory.weights < 0.66 * 135e6  # three tenths are int8
    unspared = ModelPlan(SMOLLM, Options(dtype="int4", precision={"layers.*": "int4"}))
    assert unspared.memory.weights < 0.61 * 135e6 * 1.05


@pytest.mark.parametrize("name", ROPES)
def test_rope_types_in_both_config_layouts(name, tmp_path):
    folder = tiny.save_llama(tmp_path, rope_parameters=ROPES[name] | {"rope_theta": 5000.0})
    assert error_of(folder, max_model_len=512) < TOLERANCE

    old = dict(ROPES[name])
    old["type"] = old.pop("rope_type")
    tiny.edit_json(folder / "config.json", rope_parameters=None, rope_theta=5000, rope_scaling=old)
    assert error_of(folder, max_model_len=512) < TOLERANCE


def test_longrope_uses_its_short_factors_by_default(tmp_path):
    assert error_of(tiny.save_llama(tmp_path, rope_parameters=dict(LONGROPE)), 50) < TOLERANCE


def test_dynamic_rope_stretches_to_max_model_len(tmp_path):
    rope = dict(ROPES["dynamic"])
    folder = tiny.save_llama(tmp_path, rope_parameters=rope, max_position_embeddings=128)
    with LLM(folder, dtype="float32", max_model_len=300) as llm:
        prompt = tiny.random_tokens(random.Random(0), 300)
        (result,) = llm.generate(prompt, greedy(0, prompt_logprobs=-1))
    with torch.no_grad():
        expected = reference_model(folder)(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
    assert np.abs(table(result.prompt_logprobs[1:]) - expected.numpy()).max() < TOLERANCE


@pytest.mark.parametrize(
    "fields",
    [
        {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
        {"tie_word_embeddings": True, "hidden_act": "relu", "num_key_value_heads": 6},
        {"shard_size": "100KB", "num_key_value_heads": 1, "head_dim": 128},
    ],
)
def test_llama_variants(fields, tmp_path):
    assert error_of(tiny.save_llama(tmp_path, **fields)) < TOLERANCE


@pytest.mark.parametrize(
    "fields",
    [{}, {"scale_attn_by_inverse_layer_idx": True, "n_inner": 50, "tie_word_embeddings": False}],
)
def test_gpt2_variants(fields, tmp_path):
    assert error_of(tiny.save_gpt2(tmp_path, **fields)) < TOLERANCE


def test_a_checkpoint_saved_without_its_head(gpt2, tmp_path):
    transformers.GPT2Model.from_pretrained(gpt2).save_pretrained(tmp_path)
    assert error_of(tmp_path, reference=gpt2) < TOLERANCE


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bit_weights_are_used_exactly(dtype, llama, tmp_path):
    reference_model(llama).to(getattr(torch, dtype)).save_pretrained(tmp_path)
    assert error_of(tmp_path, dtype=dtype, kv_cache_dtype="float32") < TOLERANCE


def test_the_sixteen_bit_cache_is_close(llama):
    assert error_of(llama, dtype="float16", keep_in_fp32=["*"]) < 0.02


def test_activations_past_the_range_of_float16(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.input_layernorm.weight"] *= 1e5
    tensors["model.layers.0.self_attn.q_proj.weight"] *= 1e-3
    save_file(tensors, folder / "model.safetensors")
    for dtype in ("float16", "int8"):
        with LLM(folder, dtype=dtype) as llm:
            (result,) = llm.generate("Hello there, you", greedy(4, logprobs=-1))
        assert np.isfinite(table(result.outputs[0].logprobs)).all()
