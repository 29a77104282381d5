import random

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import tiny
from checks import (
    SMOLLM,
    bits,
    divergence,
    exact_table,
    greedy,
    largest_error,
    prompt_table,
    reference_model,
    table,
)
from tuning import KINDS, reference_adapter, save_adapter
from warmline import LLM
from warmline.inputs.calibration_text import DOCUMENT

TOLERANCE = 2e-3
PROMPT = tiny.random_tokens(random.Random(0), 45)
SCORED = greedy(4, logprobs=-1, prompt_logprobs=-1)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return tiny.save_llama(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_over_each_precision(kind, request, tmp_path):
    model = request.getfixturevalue(KINDS[kind][0])
    folder = save_adapter(model, tmp_path, **KINDS[kind][1])
    reference = reference_adapter(model, folder)
    exact = exact_table(reference, PROMPT)
    for dtype in ("float32", "bfloat16", "float16", "int8"):
        with LLM(model, dtype=dtype, lora_modules={"tuned": folder}) as llm:
            tuned, base = llm.generate([PROMPT] * 2, SCORED, ["tuned", None])
        if dtype == "float32":
            assert largest_error(tuned, reference) < TOLERANCE
        left, whole = (divergence(exact, table(r.prompt_logprobs[1:])) for r in (tuned, base))
        assert left < whole / 10


def test_int8_loses_little_more_than_on_the_base_model(smollm, tmp_path):
    folder = save_adapter(SMOLLM, tmp_path, size=0.01, r=16, target_modules="all-linear")
    smollm.load_adapter("tuned", folder)
    tokens = smollm._loaded.encode(" ".join(DOCUMENT.split()[::-1][:50]))
    tuned, base = (prompt_table(smollm, tokens, name) for name in ("tuned", None))
    smollm.unload_adapter("tuned")
    losses = [
        divergence(exact_table(model, tokens), found)
        for model, found in (
            (reference_adapter(SMOLLM, folder), tuned),
            (reference_model(SMOLLM), base),
        )
    ]
    assert losses[0] < 1.5 * losses[1]
    assert not np.allclose(tuned, base, atol=1)


@pytest.mark.parametrize(
    "settings",
    [
        {"init_lora_weights": "mica"},
        {"init_lora_weights": "nora"},
        {"init_lora_weights": "Gaussian"},
        {"velora_config": {"num_groups": 4}},
        {"lora_ga_config": {"stable_gamma": 8}},  # which stays in a converted adapter's config
    ],
)
def test_options_that_matter_only_in_training(llama, tmp_path, settings):
    save_adapter(llama, tmp_path, **settings)
    with LLM(llama, dtype="float32", lora_modules={"tuned": tmp_path}) as llm:
        (tuned,) = llm.generate([PROMPT], SCORED, "tuned")
    assert largest_error(tuned, reference_adapter(llama, tmp_path)) < TOLERANCE


@pytest.mark.parametrize(
    "rename",
    [
        lambda key: key.replace("model.layers", "model.language_model.layers"),
        lambda key: key.replace("model.model.layers", "model.layers"),
        lambda key: key.replace(".weight", ".default.weight"),
    ],
)
def test_names_from_other_wrappings_and_16_bit_files(llama, llm, tmp_path, rename):
    key = "base_model.model.model.layers.0.self_attn.q_proj"
    pattern, renamed = (k.removeprefix("base_model.model.") for k in (key, rename(key)))
    save_adapter(llama, tmp_path, alpha_pattern={pattern: 40})
    file = tmp_path / "adapter_model.safetensors"
    tensors = {key: values.bfloat16() for key, values in load_file(file).items()}
    save_file({key: values.float() for key, values in tensors.items()}, file)
    llm.load_adapter("first", tmp_path)
    save_file({rename(key): values for key, values in tensors.items()}, file)
    tiny.edit_json(tmp_path / "adapter_config.json", alpha_pattern={renamed: 40})
    llm.load_adapter("second", tmp_path)
    first, second = llm.generate([PROMPT] * 2, SCORED, ["first", "second"])
    assert bits(first) == bits(second)
