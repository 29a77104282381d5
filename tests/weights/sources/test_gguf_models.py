"""A GGUF computes what transformers does on its decoded weights, with every feature on."""

import functools
import json
import random
import re
import shutil

import numpy as np
import pytest

import tiny
from checks import bits, divergence, greedy, largest_error, reference_model, table
from commands import warmline
from drafting import drafts_of
from families import save_family
from gguf_files import Contents, as_gguf_adapter
from mtp import add_mtp_layer, donor_fields
from tuning import reference_adapter, save_adapter
from warmline import LLM, LoadError
from warmline.inputs.calibration_text import DOCUMENT
from warmline.runtime.loader import ModelPlan
from warmline.runtime.options import Options
from workloads import ALONE, random_requests

PROMPT = tiny.random_tokens(random.Random(0), 50)
SCORED, WHOLE = greedy(4, logprobs=5, prompt_logprobs=5), greedy(1, prompt_logprobs=-1)
# Rows of whole blocks.
BLOCKS = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "num_attention_heads": 4}
EXPERTS = {"moe_intermediate_size": 32}
QWEN35 = {"linear_value_head_dim": 16}
LONGROPE = {"short_factor": [1.0, 1.5], "long_factor": [2.0, 3.0], "attention_factor": 1.2}
CHANGES = {
    **{name: {} for name in ("llama", "mistral", "mixtral", "qwen3", "smollm3", "gemma4_small")},
    "qwen2": {"use_sliding_window": False},
    "qwen3_moe": EXPERTS | {"mlp_only_layers": []},
    "phi3": {
        "rope_parameters": LONGROPE | {"rope_type": "longrope", "partial_rotary_factor": 0.25}
    },
    "gemma3": {"query_pre_attn_scalar": 16},
    "gemma4_large": EXPERTS | {"num_global_key_value_heads": 1},
    "qwen3_5": QWEN35,
    "qwen3_5_moe": QWEN35 | EXPERTS,
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        if name == "gpt2":
            return tiny.save_gpt2(folder, n_embd=64, n_head=4, n_inner=96)
        return save_family(name, folder, **BLOCKS | CHANGES[name])

    return save


def scored(model, adapter=None, params=SCORED, **options):
    modules = adapter and {"tuned": adapter}
    with LLM(model, **{"dtype": "float32", "threads": 1} | options, lora_modules=modules) as llm:
        return llm.generate(PROMPT, params, adapter and "tuned")[0]


@pytest.mark.parametrize("name", [*CHANGES, "gpt2"])
def test_a_family_equals_transformers_on_the_decoded_weights(name, original, tmp_path):
    contents = Contents(original(name))
    result = scored(contents.write(tmp_path / "model", "Q5_1"))
    decoded = contents.save_decoded(tmp_path / "decoded", "Q5_1")
    assert largest_error(result, reference_model(decoded)) < 5e-3


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe"])
def test_stored_blocks_hold_the_decoded_weights_in_their_input_order(name, original, tmp_path):
    plan = ModelPlan(Contents(original(name)).write(tmp_path / "model", "Q4_0"), Options())
    checkpoint, rows = plan.checkpoint, slice(1, None)
    quantized = [t for t in plan.program.tensors if checkpoint.format(t) and t.shape[0] > 1]
    assert len(quantized) > 15
    for tensor in quantized:
        order, blocks = checkpoint.input_order(tensor), checkpoint.read_blocks(tensor, rows)
        weights = checkpoint.read(tensor, rows)[:, slice(None) if order is None else order]
        assert np.array_equal(checkpoint.format(tensor).decode(blocks), weights)


def test_llama_3s_stored_rope_factors_equal_its_scaling(tmp_path):
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope |= {"original_max_position_embeddings": 32, "rope_theta": 1e4}
    folder = save_family("llama", tmp_path / "original", **BLOCKS, rope_parameters=rope)
    contents, reference = Contents(folder), reference_model(folder)
    scaled = reference.model.rotary_emb.inv_freq.numpy()
    contents.tensors["rope_freqs.weight"] = 1e4 ** -(np.arange(8) / 8) / scaled
    assert largest_error(scored(contents.write(tmp_path / "model")), reference) < 5e-3


def fuse(contents):
    for layer in range(2):
        for fused, parts in {
            "attn_qkv": ("attn_q", "attn_k", "attn_v"),
            "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
        }.items():
            tensors = [contents.tensors.pop(f"blk.{layer}.{part}.weight") for part in parts]
            contents.tensors[f"blk.{layer}.{fused}.weight"] = np.concatenate(tensors, axis=-2)


def as_ollamas_gemma3(contents):
    keys = contents.keys
    keys["gemma3.rope.global.freq_base"] = keys.pop("gemma3.rope.freq_base")
    keys |= {"gemma3.rope.local.freq_base": 1e4, "gemma3.mm.tokens_per_image": 256}
    del keys["gemma3.attention.layer_norm_rms_epsilon"]
    contents.tensors |= dict.fromkeys(("v.blk.0.attn_q.weight", "mm.norm.weight"), np.ones(8))


def as_ollamas_qwen35(contents):
    keys, tensors = contents.keys, contents.tensors
    recurrent = keys.pop("qwen35.attention.recurrent_layers")
    keys["qwen35.attention.head_count_kv"] = [0 if recurs else 2 for recurs in recurrent]
    keys |= {"qwen35.ssm.v_head_reordered": True, "qwen35.rope.mrope_interleaved": True}
    keys |= {"qwen35.mrope_sections": [1, 1, 0], "qwen35.vision.block_count": 1}
    contents.tensors = {name.replace("ssm_dt.bias", "ssm_dt"): t for name, t in tensors.items()}
    contents.tensors |= dict.fromkeys(("v.patch_embed.bias", "mtp.norm.weight"), np.ones(8))


def as_ollamas_mistral3(contents):
    keys = contents.keys | {"llama.image_token_index": 10, "llama.spatial_merge_size": 2}
    keys |= {"llama.rope.scaling.type": "default", "llama.rope.scaling.factor": 0.0}
    contents.architecture = "mistral3"
    contents.keys = {key.replace("llama", "mistral3"): value for key, value in keys.items()}


def as_ollamas_qwen3_moe(contents):
    del contents.keys["qwen3moe.expert_feed_forward_length"]
    contents.keys["qwen3moe.norm_top_k_prob"] = contents.keys.pop("qwen3moe.expert_weights_norm")


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("mixtral", fuse),
        ("gemma3", as_ollamas_gemma3),
        ("llama", as_ollamas_mistral3),
        ("qwen3_5", as_ollamas_qwen35),
        ("qwen3_moe", as_ollamas_qwen3_moe),
    ],
)
def test_other_layouts_of_the_same_weights_give_the_same_bits(name, change, original, tmp_path):
    contents = Contents(original(name))
    usual = scored(contents.write(tmp_path / "usual", "Q8_0"))
    change(contents)
    assert bits(scored(contents.write(tmp_path / "other", "Q8_0"))) == bits(usual)


YARN = {"scaling.type": "yarn", "scaling.factor": 4.0, "scaling.original_context_length": 32}


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ({"scaling.type": "linear", "scaling.factor": 4.0}, {"scale_linear": 4.0}),
        (YARN, YARN | {"scaling.yarn_attn_factor": 0.878}),
    ],
)
def test_other_records_of_the_same_rope_scaling_give_the_same_ops(usual, other, original, tmp_path):
    programs = []
    for index, keys in enumerate((usual, other, {})):
        contents = Contents(original("llama"))
        contents.keys |= {f"llama.rope.{key}": value for key, value in keys.items()}
        programs.append(
            repr(ModelPlan(contents.write(tmp_path / str(index)), Options()).program.ops)
        )
    assert programs[0] == programs[1] != programs[2]


def test_any_shard_names_a_split_file(original, tmp_path):
    contents = Contents(original("llama"))
    whole = scored(contents.write(tmp_path / "whole"))
    contents.write(tmp_path / "m.gguf", split_max_tensors=8)
    assert bits(scored(tmp_path / "m-00002-of-00003.gguf")) == bits(whole)
    shutil.copy(tmp_path / "m-00001-of-00003.gguf", tmp_path / "m-00003-of-00003.gguf")
    with pytest.raises(LoadError, match=r"00003-of-00003\.gguf is not the shard"):
        scored(tmp_path / "m-00001-of-00003.gguf")
    (tmp_path / "m-00003-of-00003.gguf").unlink()
    with pytest.raises(LoadError, match=r"00003-of-00003\.gguf is missing"):
        scored(tmp_path / "m-00001-of-00003.gguf")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"target_modules": ["embed_tokens", "q_proj", "k_proj"], "use_dora": True}),
        ("gemma3", {"modules_to_save": ["q_norm", "input_layernorm", "embed_tokens"]}),
        ("qwen3_5", {"target_modules": "all-linear", "use_dora": True}),
    ],
)
def test_a_peft_adapter_for_the_original_fits(name, settings, original, tmp_path):
    contents = Contents(original(name))
    decoded = contents.save_decoded(tmp_path / "decoded", "Q8_0")
    adapter = save_adapter(original(name), tmp_path / "adapter", **settings)
    result = scored(contents.write(tmp_path / "model", "Q8_0"), adapter)
    assert largest_error(result, reference_adapter(decoded, adapter)) < 5e-3


def test_a_gguf_adapter_gives_the_bits_of_its_peft_original(original, tmp_path):
    base, ranks = original("llama"), {"k_proj": 3}
    peft = save_adapter(base, tmp_path / "peft", target_modules="all-linear", rank_pattern=ranks)
    contents, model = as_gguf_adapter(base, peft), Contents(base).write(tmp_path / "model")
    adapter, expected = contents.write(tmp_path / "adapter"), bits(scored(base, peft))
    assert bits(scored(base, adapter)) == bits(scored(model, adapter)) == expected
    with pytest.raises(LoadError, match="is a LoRA adapter"):
        scored(adapter)
    with pytest.raises(LoadError, match="is a whole model"):
        scored(base, model)
    contents.tensors["blk.9.attn_q.weight.lora_a"] = np.ones((8, 64))
    with pytest.raises(LoadError, match=r"blk\.9\.attn_q.* matches no module"):
        scored(base, contents.write(adapter))


@pytest.mark.parametrize(("name", "kind"), [("llama", "Q4_0"), ("qwen3_5_moe", "Q8_0")])
def test_every_feature_gives_the_bits_of_a_request_alone(name, kind, original, tmp_path):
    rng, model = random.Random(name), Contents(original(name)).write(tmp_path / "model", kind)
    prompts, params = random_requests(rng, 4)
    prompts, params = [*prompts, PROMPT], [*params, greedy(20, logprobs=2)]
    names = [None, "tuned", None, "tuned", None]
    save_adapter(original(name), tmp_path / "tuned", target_modules=r".*\.(q|out|down)_proj")
    shared = {"lora_modules": {"tuned": tmp_path / "tuned"}, "state_dir": tmp_path, "threads": 1}
    with LLM(model, **shared | ALONE) as llm:
        assert kind.lower() in llm.precision_plan.values()
        alone = [*map(bits, llm.generate(prompts, params, names))]
    for options in (
        {"speculative_model": model, "num_speculative_tokens": 4, "max_num_batched_tokens": 50},
        {"tensor_parallel_size": 2},
    ):
        with LLM(model, **shared, **options) as llm:
            for _ in ("cold or from disk", "from memory"):
                results = llm.generate(prompts, params, names)
                assert [*map(bits, results)] == alone
            assert any(result.num_cached_tokens for result in results)


@pytest.mark.parametrize("rows", [400, 450])
def test_a_gguf_drafts_for_a_model_padded_to_another_size(rows, original, tmp_path):
    model = reference_model(original("llama"))
    model.resize_token_embeddings(rows, mean_resizing=False)
    model.save_pretrained(tmp_path)
    shutil.copy(original("llama") / "tokenizer.json", tmp_path)
    drafter = Contents(tmp_path).write(tmp_path / "drafter", "Q8_0")
    with LLM(original("llama"), speculative_model=drafter, num_speculative_tokens=2) as llm:
        (result,) = llm.generate(PROMPT, greedy(30))
    assert result.metrics.num_accepted_tokens > 10


def as_ollamas_mtp(contents):
    """Under `mtp.`, with transformers' norms, and its names for the outer tensors and experts."""
    layers, prefix = contents.config["num_hidden_layers"], contents.architecture
    for name in [name for name in contents.tensors if name.startswith(f"blk.{layers}.")]:
        values = contents.tensors.pop(name) - ("norm" in name)
        if "nextn" not in name and "_exps" not in name:
            contents.tensors[name.replace(f"blk.{layers}", "mtp.layers.0")] = values
    for name, values in contents.originals.items():
        if re.match(r"mtp\.(?!layers)|mtp.*\.experts\.", name):
            contents.tensors[name] = values
    contents.keys |= {f"{prefix}.block_count": layers, f"{prefix}.nextn_predict_layers": None}


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_an_mtp_layer_drafts_as_the_originals_wherever_it_is_kept(name, original, tmp_path):
    donor = save_family(name, tmp_path / "donor", **BLOCKS | CHANGES[name] | donor_fields(name))
    add_mtp_layer(name, folder := shutil.copytree(original(name), tmp_path / "original"), donor)
    inside, alone, ollamas = (Contents(folder) for _ in range(3))
    last = f"blk.{inside.config['num_hidden_layers']}."
    alone.tensors = {n: t for n, t in alone.tensors.items() if "blk." not in n or last in n}
    as_ollamas_mtp(ollamas)
    without, head = (
        Contents(original(name)).write(tmp_path / "without"),
        alone.write(tmp_path / "head"),
    )

    def drafted(model, drafter):
        drafts, _ = drafts_of(model, drafter, threads=1)
        return np.array([drafted for _, drafted in drafts if len(drafted) == 3])

    expected = drafted(folder, "mtp")
    assert np.allclose(drafted(inside.write(tmp_path / "inside"), "mtp"), expected, atol=2e-3)
    assert np.allclose(drafted(ollamas.write(tmp_path / "ollamas"), "mtp"), expected, atol=2e-3)
    assert np.allclose(drafted(without, head), expected, atol=2e-3)
    quantized = inside.write(tmp_path / "quantized", "Q8_0")
    drafting = {"speculative_model": "mtp", "num_speculative_tokens": 2}
    assert bits(scored(quantized, dtype="auto", **drafting)) == bits(
        scored(quantized, dtype="auto")
    )
    with pytest.raises(LoadError, match="has no MTP layer"):
        scored(without, speculative_model="mtp")
    with pytest.raises(LoadError, match="give it as speculative_model"):
        scored(head)


def test_modules_kept_in_float32_run_their_decoded_weights(original, tmp_path):
    model = Contents(original("llama")).write(tmp_path / "model", "Q4_0")
    plan = ModelPlan(model, Options(keep_in_fp32=["down_proj"])).precision
    assert {plan[f"model.layers.1.mlp.{name}_proj"] for name in ("up", "gate")} == {"q4_0"}
    assert plan["model.layers.1.mlp.down_proj"] == "float32"
    everything = {"dtype": "auto", "keep_in_fp32": ["*"], "kv_cache_dtype": "float32"}
    assert bits(scored(model, **everything)) == bits(scored(model))


def test_the_torch_backend_runs_one(original, tmp_path, monkeypatch):
    model = Contents(original("qwen3_5")).write(tmp_path / "model", "Q4_1")
    exact = table(scored(model, params=WHOLE).prompt_logprobs[1:])
    monkeypatch.setenv("WARMLINE_BACKEND", "torch")
    result = scored(model, params=WHOLE, dtype="auto", kv_cache_memory_bytes="20MB")
    assert divergence(exact, table(result.prompt_logprobs[1:])) < 2e-3


def test_a_file_that_was_edited_in_place_shares_no_cache(original, tmp_path):
    contents, hits = Contents(original("llama")), []
    for change in (0, 0, 1):  # the second is a copy of the first
        contents.tensors["blk.0.ffn_up.weight"][3, 5] += change
        model = contents.write(tmp_path / "model", "Q8_0")
        with LLM(model, state_dir=tmp_path, threads=1) as llm:
            hits.append(llm.generate(PROMPT, greedy(1))[0].num_cached_tokens)
    assert hits == [0, 48, 0]


def test_a_session_goes_on_warm_after_a_restart(original, tmp_path):
    model, asked = Contents(original("llama")).write(tmp_path / "model", "Q8_0"), "Why? " * 20
    with LLM(model, state_dir=tmp_path, threads=1) as llm:
        llm.session("s").send(asked, greedy(4))
    with LLM(model, state_dir=tmp_path, threads=1) as llm:
        assert llm.session("s").send(asked, greedy(4)).num_cached_tokens >= 32


def test_the_commands_take_a_gguf(original, tmp_path):
    model = Contents(original("llama")).write(tmp_path / "model", "Q4_0")
    assert "q4_0" in warmline("inspect", model)
    (tmp_path / "text").write_text(DOCUMENT[:500])
    assert "KL" in warmline("quality", model, tmp_path / "text", "--threads", "1")
    printed = warmline(
        "generate", model, "Hi", "--load-format", "dummy", "--max-tokens", "2", "--json"
    )
    assert json.loads(printed)["outputs"]
