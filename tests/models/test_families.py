"""What every family must do, and what windowed, recurrent and composite models add to that."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny
from checks import (
    SMOLLM,
    as_q8_0,
    assert_idle,
    bits,
    divergence,
    exact_table,
    greedy,
    largest_error,
    prompt_table,
    record_steps,
    reference_model,
    rows_in,
    table,
)
from families import FAMILIES, RECOMBINED, config_of
from tuning import STACKS, is_mixture, reference_adapter, save_adapter
from warmline import LLM
from warmline.errors import InputError, LoadError
from warmline.runtime.loader import ModelPlan
from warmline.runtime.options import Options
from workloads import ALONE, random_requests

PROMPT = tiny.random_tokens(random.Random(0), 300)
SCORED = greedy(20, logprobs=5, prompt_logprobs=5)
INT4 = {"dtype": "int4", "kv_cache_dtype": "int8"}
WINDOWED = ["mistral", "gemma3", "gemma4_small", "qwen3_5", "nemotron_h", "lfm2"]
TARGETS = (
    r".*\.(q_proj|kv_b_proj|qkv_proj|o_proj|in_proj|in_proj_qkvz?|mlp\.gate_up_proj"
    r"|(?<!mixer\.)out_proj)"  # peft refuses Nemotron's
)


def test_equals_transformers(family):
    with LLM(family, dtype="float32", max_num_batched_tokens=70) as llm:
        (result,) = llm.generate(PROMPT, SCORED)
    assert largest_error(result, reference_model(family)) < 5e-3


def test_int8_is_of_the_order_of_q8_0(family):
    """SmoothQuant gains nothing on random weights. Medians, as a token may change expert."""
    with LLM(family) as llm:
        (result,) = llm.generate(PROMPT, greedy(1, prompt_logprobs=-1))
    exact = exact_table(reference_model(family), PROMPT)
    tables = (
        table(result.prompt_logprobs[1:]),
        exact_table(as_q8_0(reference_model(family)), PROMPT),
    )
    ours, theirs = (np.median(np.abs(found - exact)) for found in tables)
    assert ours < 2 * theirs


def test_int8_is_as_good_as_q8_0_with_huge_activations_that_calibration_never_saw(tmp_path):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(SMOLLM), reference_model(SMOLLM)
    tokens = tokenizer(Path(json.__file__).read_text()).input_ids[:192]
    rare = tokenizer.convert_tokens_to_ids("<gh_stars>")
    tokens[5::6] = [rare] * len(tokens[5::6])
    is_rare, mlp, seen = torch.tensor(tokens[:-1]) == rare, model.model.layers[0].mlp, {}
    for name in ("gate_proj", "down_proj"):
        getattr(mlp, name).register_forward_pre_hook(
            lambda _, x, name=name: seen.update({name: x[0][0]})
        )
    exact_table(model, tokens)
    # Three neurons come to fire on that token alone, at 1,000 times the others' size.
    x, usual = seen["gate_proj"], seen["down_proj"].square().mean().sqrt()
    centred = x.T @ x + x.square().sum() / 5000 * torch.eye(x.shape[1])
    probe = torch.linalg.solve(centred, x.T @ (is_rare * 2.0 - 1))
    with torch.no_grad():
        mlp.gate_proj.weight[[7, 600, 1200]] = 30 * probe
        mlp.up_proj.weight[[7, 600, 1200]] = 1000 * usual / 30 * probe
    exact = exact_table(model, tokens)
    assert seen["down_proj"][is_rare, 7].median() > 800 * usual
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)

    with LLM(tmp_path, state_dir=tmp_path) as llm:
        found = prompt_table(llm, tokens)
    rounded = exact_table(as_q8_0(model), tokens)
    print(f"KL {divergence(exact, found):.5f}, against Q8_0's {divergence(exact, rounded):.5f}")
    assert divergence(exact, found) <= divergence(exact, rounded)


@pytest.mark.parametrize(
    ("family", "precision"),
    [pytest.param(name, {}, id=f"{name}-default") for name in FAMILIES]
    + [pytest.param(name, INT4, id=f"{name}-int4") for name in FAMILIES if name not in RECOMBINED],
    indirect=["family"],
)
def test_every_feature_gives_the_bits_of_a_request_alone(family, precision, tmp_path):
    rng = random.Random(family.name)
    prompts, params = random_requests(rng, 8)
    names = [rng.choice([None, "tuned"]) for _ in prompts]
    stacks = STACKS if is_mixture(family) else None
    save_adapter(family, tmp_path / "tuned", target_modules=TARGETS, target_parameters=stacks)
    shared = {"lora_modules": {"tuned": tmp_path / "tuned"}, "state_dir": tmp_path} | precision
    with LLM(family, **shared, **ALONE) as llm:
        alone = [*map(bits, llm.generate(prompts, params, names))]
    for options in (
        {"max_num_batched_tokens": 50, "num_scheduler_steps": 8, "speculative_model": "none"},
        # The model drafts for itself, and is wrong where there is an adapter.
        {"speculative_model": family, "num_speculative_tokens": 5, "max_num_seqs": 5},
        {"tensor_parallel_size": 2},
    ):
        with LLM(family, **shared, **options) as llm:
            for _ in ("cold or from disk", "from memory"):
                results = llm.generate(prompts, params, names)
                assert [*map(bits, results)] == alone
            assert any(result.num_cached_tokens for result in results)
            assert_idle(llm)


def test_int4_quantises_a_fused_qkv_projection(family_folder):
    plan = ModelPlan(family_folder("phi3"), Options(dtype="int4")).precision
    assert plan["model.layers.0.self_attn.qkv_proj"] == "int4"


@pytest.mark.parametrize("name", ["phi3", "gemma3", "qwen3_5"])
def test_adapters_equal_peft(name, family_folder, tmp_path):
    model = family_folder(name)
    save_adapter(
        model, tmp_path, target_modules=TARGETS, modules_to_save=["input_layernorm", "k_norm"]
    )
    with LLM(model, dtype="float32", lora_modules={"a": tmp_path}) as llm:
        (result,) = llm.generate(PROMPT[:60], SCORED, "a")
    assert largest_error(result, reference_adapter(model, tmp_path)) < 2e-3


@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_next", "nemotron_h"])
def test_adapters_of_fused_matrices_equal_peft(name, family_folder, tmp_path):
    model = family_folder(name)
    save_adapter(model, tmp_path, target_modules=TARGETS, use_dora=name == "qwen3_next")
    with LLM(model, dtype="float32", lora_modules={"a": tmp_path}) as llm:
        (result,) = llm.generate(PROMPT[:60], SCORED, "a")
    assert largest_error(result, reference_adapter(model, tmp_path)) < 2e-3


def test_dora_on_an_absorbed_matrix_is_refused(family_folder, tmp_path):
    model = family_folder("deepseek_v3")
    save_adapter(model, tmp_path, target_modules=["kv_b_proj"], use_dora=True)
    with pytest.raises(LoadError, match="takes a plain LoRA"):
        LLM(model, lora_modules={"a": tmp_path})


@pytest.mark.parametrize("name", WINDOWED)
@pytest.mark.parametrize("resent", ["the whole reply", "none of the generation prompt"])
def test_the_next_turn_computes_only_what_is_new_after_a_restart(
    name, resent, family_folder, tmp_path
):
    model, first = family_folder(name), PROMPT[:195]
    with LLM(model, state_dir=tmp_path) as llm:
        reply = llm.generate(first, greedy(40))[0].outputs[0].token_ids
    old = first + reply if resent == "the whole reply" else first[:-5]
    with LLM(model, **ALONE) as llm:
        (cold,) = llm.generate(old + PROMPT[-20:], greedy(1, logprobs=2))
    with LLM(model, state_dir=tmp_path) as llm:
        steps = record_steps(llm)
        (warm,) = llm.generate(old + PROMPT[-20:], greedy(1, logprobs=2))
    assert rows_in(steps) <= 20 + 16
    assert bits(warm) == bits(cold)


@pytest.mark.parametrize("name", WINDOWED)
def test_a_rewound_session_is_warm_and_exact(name, family_folder, tmp_path):
    with LLM(family_folder(name), state_dir=tmp_path) as llm:
        chat = llm.session()
        chat.send("A first question, of some length. " * 4, greedy(30))
        second = chat.send("A second.", greedy(30, logprobs=1))
        chat.send("A third.", greedy(30))
        chat.rewind(2)
        again = chat.send("A second.", greedy(30, logprobs=1))
    assert bits(again) == bits(second)
    assert again.num_cached_tokens >= len(again.prompt_token_ids) - 16


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_a_damaged_snapshot_is_a_miss(name, family_folder, tmp_path):
    with LLM(family_folder(name), state_dir=tmp_path) as llm:
        (cold,) = llm.generate(PROMPT, greedy(4, logprobs=1))
        size = llm._loaded.engine.backend.block_bytes(llm._loaded.plan.window_specs[0].group)
    damaged = [f for f in (tmp_path / "blocks").glob("*.block") if f.stat().st_size == size + 16]
    assert damaged
    for file in damaged:
        file.write_bytes(bytes(size + 16))
    with LLM(family_folder(name), state_dir=tmp_path) as llm:
        assert bits(llm.generate(PROMPT, greedy(4, logprobs=1))[0]) == bits(cold)
        assert_idle(llm)


@pytest.mark.parametrize("name", WINDOWED)
def test_a_window_group_needs_no_more_blocks_than_it_reserves(name, family_folder):
    with LLM(family_folder(name), **ALONE) as llm:
        alone = llm.generate([PROMPT, PROMPT[50:]], greedy(100, logprobs=1))
    with LLM(family_folder(name)) as llm:
        _, group = llm._loaded.engine.scheduler.kv_cache.groups
        group.pool.size = group.spec.reserved_blocks(400)
        assert group.pool.size <= 5
        results = llm.generate([PROMPT, PROMPT[50:]], greedy(100, logprobs=1))
        assert_idle(llm)
    assert [*map(bits, results)] == [*map(bits, alone)]


def test_a_shared_opening_gets_a_snapshot(family_folder):
    with LLM(family_folder("qwen3_5")) as llm:
        results = [llm.generate(PROMPT[:100] + [token] * 60, greedy(1))[0] for token in (5, 6, 7)]
    assert [result.num_cached_tokens for result in results] == [0, 0, 96]


def save_composite(name, folder):
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "depth": 1,
        "num_heads": 2,
        "image_size": 28,
        "patch_size": 14,
    }
    text = config_of(name, pad_token_id=0)
    outer = {
        "text_config": text.to_dict(),
        "vision_config": vision,
        "tie_word_embeddings": text.tie_word_embeddings,
    }
    config = transformers.AutoConfig.for_model(
        text.model_type.removesuffix("_text"), mm_tokens_per_image=4, **outer
    )
    return tiny.save(folder, transformers.AutoModelForImageTextToText.from_config, config)


@pytest.mark.parametrize("name", ["gemma3", "gemma4_small", "qwen3_5_moe"])
def test_a_composite_loads_its_text_model_and_adapters_of_either_form(
    name, family_folder, tmp_path, caplog
):
    model = save_composite(name, tmp_path / "model")
    reference = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    save_adapter(family_folder(name), tmp_path / "plain", target_modules=TARGETS)
    file = shutil.copytree(tmp_path / "plain", tmp_path / "nested") / "adapter_model.safetensors"
    save_file(
        {k.replace(".layers.", ".language_model.layers."): v for k, v in load_file(file).items()},
        file,
    )
    adapters = {form: tmp_path / form for form in ("plain", "nested")}
    with LLM(model, dtype="float32", lora_modules=adapters) as llm:
        base, plain, nested = llm.generate([PROMPT[:90]] * 3, SCORED, [None, *adapters])
        assert sum("language_model" not in module for module in llm.precision_plan) <= 1
        with pytest.raises(InputError, match="images are not supported"):
            llm.chat(
                [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}]
            )
    assert largest_error(base, reference) < 5e-3
    assert bits(plain) == bits(nested) != bits(base)
    assert "no use for" not in caplog.text


@pytest.mark.parametrize("order", [1, -1])
def test_a_composite_and_a_plain_model_keep_their_own_plans(order, family_folder, tmp_path):
    loads = [(save_composite("qwen3_5", tmp_path), ["out_proj"]), (family_folder("qwen3_5"), [])]
    for model, extra in loads[::order]:
        plan = ModelPlan(model, Options(keep_in_fp32=extra)).precision
        wide = {
            n.rpartition(".")[2] for n, dtype in plan.items() if "proj" in n and dtype == "float32"
        }
        assert wide == {"in_proj_a", "in_proj_b", *extra}


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("qwen3", "use_bidirectional_attention", True),
        ("gemma4_small", "use_bidirectional_attention", "all"),
        ("gemma4_small", "per_layer_config", {"1": {"sliding_window": 3}}),
        ("qwen2", "dual_chunk_attention_config", {"chunk_size": 8}),
        ("qwen3", "layer_types", ["chunked_attention"] * 2),
        ("qwen3_5", "attn_output_gate", False),
        ("qwen3_moe", "num_experts_per_tok", 99),
        ("deepseek_v3", "scoring_func", "sqrtsoftplus"),
        ("deepseek_v2", "topk_method", "sinkhorn"),
        ("granitemoehybrid", "normalization_function", "layernorm"),
        ("granitemoehybrid", "position_embedding_type", "alibi"),
        ("lfm2", "block_use_swiglu", False),
        ("nemotron_h", "sliding_window", 64),
        ("nemotron_h", "time_step_limit", [1, 0]),
        ("mistral", "final_logit_softcapping", 30.0),
    ],
)
def test_a_field_that_is_not_implemented_is_refused_by_name(
    name, field, value, family_folder, tmp_path
):
    config = json.loads((family_folder(name) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {field: value}))
    with pytest.raises(LoadError, match=field):
        LLM(tmp_path, load_format="dummy")
