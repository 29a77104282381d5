"""LoRA on a mixture's experts and router, against peft."""

import random

import pytest

import tiny
from checks import greedy, largest_error, reference_model
from tuning import STACKS, reference_adapter, save_adapter, save_per_expert_adapter
from warmline import LLM
from warmline.errors import LoadError

PROMPT = tiny.random_tokens(random.Random(0), 30)
SCORED = greedy(3, logprobs=5, prompt_logprobs=5)
STACKED = {
    "both stacks and the router": (
        "qwen3_moe",
        {
            "target_parameters": [*STACKS, "mlp.gate.weight"],
            "rank_pattern": {"experts.gate_up_proj": 3, "gate.weight": 2},
            "alpha_pattern": {"experts.down_proj": 5},
        },
    ),
    "all linears": ("mixtral", {"target_modules": "all-linear", "use_rslora": True}),
    "interleaved gate and up, in one layer": (
        "gpt_oss",
        {"target_parameters": ["1.mlp.experts.gate_up_proj", "experts.down_proj"]},
    ),
    "renamed modules": (
        "granitemoe",
        {"target_parameters": ["experts.gate_up_proj", "router.weight"], "target_modules": []},
    ),
    "beside a dense MLP": ("gemma4_large", {"target_parameters": STACKS}),
}


def assert_equals_peft(model, adapter):
    with LLM(model, dtype="float32", lora_modules={"tuned": adapter}) as llm:
        tuned, base = llm.generate([PROMPT] * 2, SCORED, ["tuned", None])
    assert largest_error(tuned, reference_adapter(model, adapter)) < 2e-3
    assert largest_error(base, reference_model(model)) < 2e-3


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("kind", STACKED)
def test_target_parameters(kind, backend, family_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("WARMLINE_BACKEND", backend)
    model, settings = family_folder(STACKED[kind][0]), STACKED[kind][1]
    save_adapter(model, tmp_path, **{"target_modules": ["q_proj"]} | settings)
    assert_equals_peft(model, tmp_path)


@pytest.mark.parametrize(
    ("name", "projections"),
    [("mixtral", ["w1", "w2", "w3", "gate"]), ("qwen2_moe", ["down_proj", "q_proj"])],
)
def test_a_module_for_each_expert(name, projections, family_folder, tmp_path):
    model = family_folder(name)
    assert_equals_peft(model, save_per_expert_adapter(model, tmp_path, projections))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"r": 4}, "implies"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters names"),
        ({"target_parameters": "experts.down_proj"}, "must be a list"),
    ],
)
def test_a_config_that_does_not_describe_the_stacks(changes, message, family_folder, tmp_path):
    model = family_folder("qwen3_moe")
    save_adapter(model, tmp_path, target_modules=["q_proj"], target_parameters=STACKS)
    tiny.edit_json(tmp_path / "adapter_config.json", **changes)
    with pytest.raises(LoadError, match=message):
        LLM(model, lora_modules={"tuned": tmp_path})
