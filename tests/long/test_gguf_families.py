"""Every family, through llama.cpp's converter and llama-quantize."""

import random
import re
import subprocess

import pytest

import tiny
from checks import bits, greedy, largest_error, reference_model
from converter import LLAMA_CPP, convert, convert_adapter, decoded_copy, needs_llama_cpp, quantize
from drafting import drafts_of
from families import FAMILIES, FULL, RECURRENT, SLIDING, YARN, save_family
from mtp import add_mtp_layer, donor_fields
from tuning import save_adapter, save_per_expert_adapter
from warmline import LLM

pytestmark = needs_llama_cpp

VOCABULARY = 402  # the converter cuts Gemma's embedding to this
PROMPT = [random.Random(index).randrange(VOCABULARY) for index in range(60)]
# K-quants need rows that are multiples of 256. Other widths fall back to other types.
WIDE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "head_dim": 64,
}
EXPERTS = {"moe_intermediate_size": 64}
GEMMA4 = {"global_head_dim": 128, "vocab_size_per_layer_input": VOCABULARY}
QWEN35 = {"linear_key_head_dim": 32, "linear_value_head_dim": 64}
MLA = EXPERTS | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 256,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "head_dim": 16,
    "v_head_dim": 64,
}
# With each family's sizes, and without the settings that the converter does not record.
CHANGES = {
    "mistral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": []},
    "phi3": {
        "original_max_position_embeddings": 256,
        "rope_parameters": {
            "rope_type": "longrope",
            "partial_rotary_factor": 0.125,
            "short_factor": [1.0, 1.5, 2.0, 2.5],
            "long_factor": [2.0, 3.0, 4.0, 5.0],
        },
    },
    "gemma3": {
        "num_hidden_layers": 6,
        "layer_types": [SLIDING] * 5 + [FULL],
        "query_pre_attn_scalar": 64,
    },
    "gemma4_small": GEMMA4 | {"hidden_size_per_layer_input": 32},
    "gemma4_large": GEMMA4 | EXPERTS | {"num_global_key_value_heads": 1},
    "gemma4_unified": {"global_head_dim": 128},
    "gemma2": {"query_pre_attn_scalar": 64},
    "gpt_oss": {"swiglu_limit": 7.0},
    "ministral": {"sliding_window": None, "layer_types": [FULL] * 2},
    "ministral3": {
        "rope_parameters": YARN
        | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3}
        | {"original_max_position_embeddings": 16, "factor": 32.0}
    },
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 64, "use_sliding_window": False},
    "qwen3_5": QWEN35,
    "qwen3_5_moe": QWEN35 | EXPERTS | {"shared_expert_intermediate_size": 64},
    "qwen3_next": QWEN35 | EXPERTS | {"shared_expert_intermediate_size": 64, "mlp_only_layers": []},
    "deepseek_v2": MLA | {"q_lora_rank": 64},  # which llama.cpp needs unless there are 27 layers
    "deepseek_v3": MLA | {"q_lora_rank": 64},
    "glm4_moe": EXPERTS,
    "glm4_moe_lite": MLA | {"q_lora_rank": 64},
    "granitemoehybrid": {"shared_intermediate_size": 64},
    "nemotron_h": EXPERTS
    | {"layers_block_type": [RECURRENT, "moe", FULL, "moe"], "mamba_head_dim": 64}
    | {"moe_shared_expert_intermediate_size": 64, "moe_latent_size": 32},
    "lfm2": {"block_multiple_of": 64, "conv_bias": False},
    "lfm2_moe": EXPERTS,
}
# The converter knows these only as their published configs have them.
PUBLISHED = {
    "gemma4_unified": {"architectures": ["Gemma4UnifiedForConditionalGeneration"]},
    "ministral": {"architectures": ["MistralForCausalLM"]},
    "deepseek_v3": {"scoring_func": "sigmoid"},
    "glm4_moe_lite": {"first_k_dense_replace": 1, "num_nextn_predict_layers": 0},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
}
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_type": "llama3"}
STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 5e4}


def assert_equals_transformers(folder, tmp_path, *flags):
    if re.search("qwen3_5|qwen3_next|glm4_moe", (folder / "config.json").read_text()):
        flags = (*flags, "--no-mtp")
    quantized = quantize(convert(folder, tmp_path / "model.gguf", *flags))
    with LLM(quantized, dtype="float32", threads=1) as llm:
        (result,) = llm.generate(PROMPT, greedy(5, logprobs=5, prompt_logprobs=5))
    decoded = decoded_copy(folder, quantized, tmp_path / "decoded", *flags)
    assert largest_error(result, reference_model(decoded)) < 5e-3


def save_wide(name, folder, **changes):
    save_family(name, folder, **WIDE | CHANGES.get(name, {}) | changes)
    if name in PUBLISHED:
        tiny.edit_json(folder / "config.json", **PUBLISHED[name])
    return folder


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_equals_transformers_on_the_decoded_weights(name, tmp_path):
    assert_equals_transformers(save_wide(name, tmp_path / "model"), tmp_path)


def test_gpt2_does(tmp_path):
    folder = tiny.save_gpt2(tmp_path / "model", n_embd=256, n_head=4, n_ctx=512)
    assert_equals_transformers(folder, tmp_path)


@pytest.mark.parametrize(
    "rope", [LLAMA3, {"rope_type": "yarn", "beta_fast": 8.0}, {"rope_type": "linear"}], ids=str
)
def test_rope_scaling_does(rope, tmp_path):
    folder = save_wide("llama", tmp_path / "model", rope_parameters=STRETCHED | rope)
    assert_equals_transformers(folder, tmp_path)


@pytest.mark.parametrize(
    ("name", "targets"),
    [("llama", "all-linear"), ("phi3", "all-linear"), ("qwen3_5", r".*\.([qkv]|down|in)_proj.*")],
)
def test_a_converted_adapter_gives_the_bits_of_its_peft_original(name, targets, tmp_path):
    folder = save_wide(name, tmp_path / "model")
    tiny.edit_json(folder / "config.json", mtp_num_hidden_layers=1)  # as Qwen3.5's must have
    peft = save_adapter(folder, tmp_path / "peft", target_modules=targets)
    adapters = {"peft": peft, "gguf": convert_adapter(peft, folder, tmp_path / "adapter.gguf")}
    flags = ["--no-mtp"] * (name == "qwen3_5")
    quantized = quantize(convert(folder, tmp_path / "model.gguf", *flags))
    with LLM(quantized, lora_modules=adapters, threads=1) as llm:
        base, *tuned = llm.generate([PROMPT] * 3, greedy(5, logprobs=5), [None, *adapters])
    assert bits(tuned[0]) == bits(tuned[1]) != bits(base)


@pytest.mark.parametrize(
    ("name", "projections"),
    [("mixtral", ["w1", "w2", "w3"]), ("qwen3_moe", ["gate_proj", "up_proj", "down_proj", "gate"])],
)
def test_a_converted_adapter_of_experts_does(name, projections, tmp_path):
    folder = save_wide(name, tmp_path / "model")
    peft = save_per_expert_adapter(folder, tmp_path / "peft", projections)
    adapters = {"peft": peft, "gguf": convert_adapter(peft, folder, tmp_path / "adapter.gguf")}
    with LLM(quantize(convert(folder, tmp_path / "model.gguf")), lora_modules=adapters) as llm:
        base, *tuned = llm.generate([PROMPT] * 3, greedy(5, logprobs=5), [None, *adapters])
    assert bits(tuned[0]) == bits(tuned[1]) != bits(base)


def test_a_converted_mtp_layer_drafts_as_the_original_inside_or_apart(tmp_path):
    name, sizes = "qwen3_5_moe", WIDE | CHANGES["qwen3_5_moe"] | {"vocab_size": tiny.VOCABULARY}
    folder = save_family(name, tmp_path / "model", **sizes)
    add_mtp_layer(name, folder, save_family(name, tmp_path / "donor", **sizes | donor_fields(name)))
    inside, model, head = (
        convert(folder, tmp_path / f"m{''.join(flags)}.gguf", *flags)
        for flags in ([], ["--no-mtp"], ["--mtp"])
    )
    expected, *others = (
        [[token for token, _ in drafted] for _, drafted in drafts_of(*pair, threads=1)[0]]
        for pair in ((folder, "mtp"), (inside, "mtp"), (model, head))
    )
    assert others == [expected] * 2


def test_llama_cpps_shards_give_the_whole_files_bits(tmp_path):
    whole = quantize(convert(save_wide("llama", tmp_path / "model"), tmp_path / "model.gguf"))
    flags = ("--split-max-tensors", "11", "--no-tensor-first-split")
    subprocess.run(
        [LLAMA_CPP / "build/bin/llama-gguf-split", *flags, whole, tmp_path / "m"], check=True
    )
    results = []
    for file in (whole, max(tmp_path.glob("m-*.gguf"))):
        with LLM(file, threads=1) as llm:
            results.append(bits(llm.generate(PROMPT, greedy(5, logprobs=5))[0]))
    assert results[0] == results[1]


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3_5_moe"])
def test_fused_projections_do(name, tmp_path):
    folder = save_wide(name, tmp_path / "model")
    assert_equals_transformers(folder, tmp_path, "--fuse-qkv", "--fuse-gate-up-exps")
