"""What peft saves beside LoRA's matrices: trained tokens, narrowed targets, a chat template."""

import json
import random
import shutil

import pytest

import tiny
from checks import greedy, largest_error
from tuning import ATTENTION, reference_adapter, save_adapter
from warmline import LLM, LoadError, SamplingParams

TRAINED = [5, 402, 17]
PROMPT = TRAINED + tiny.random_tokens(random.Random(0), 20)
ASKED = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def llm(llama):
    with LLM(llama, dtype="float32", threads=1) as llm:
        yield llm


def error_from_peft(llm, model, folder):
    llm.load_adapter("tuned", folder)
    (result,) = llm.generate(PROMPT, greedy(2, logprobs=-1, prompt_logprobs=-1), "tuned")
    return largest_error(result, reference_adapter(model, folder))


@pytest.mark.parametrize(
    ("is_tied", "indices"),
    [(False, TRAINED), (True, TRAINED), (False, {"embed_tokens": TRAINED, "lm_head": [17, 9]})],
)
def test_trained_tokens_equal_peft(is_tied, indices, tmp_path):
    model = tiny.save_llama(tmp_path / "model", tie_word_embeddings=is_tied)
    folder = save_adapter(model, tmp_path / "adapter", trainable_token_indices=indices)
    with LLM(model, dtype="float32", threads=1) as llm:
        assert error_from_peft(llm, model, folder) < 2e-3
        tiny.edit_json(folder / "adapter_config.json", trainable_token_indices=[5, 403, 17])
        with pytest.raises(LoadError, match="trainable_token_indices"):
            llm.load_adapter("tuned", folder)


@pytest.mark.parametrize(
    "narrowed",
    [
        {"target_modules": ["q_proj", "layers.1.self_attn.o_proj"]},
        {"target_modules": r".*\.0\..*[kv]_proj"},
        {"exclude_modules": ["k_proj", "model.layers.0.self_attn.v_proj"]},
        {"exclude_modules": r".*\.1\..*"},
        {"layers_to_transform": 0},
        {"layers_to_transform": [1], "layers_pattern": "layers"},
    ],
    ids=str,
)
def test_targets_narrowed_after_training_equal_peft(narrowed, llm, llama, tmp_path):
    save_adapter(llama, tmp_path, target_modules=ATTENTION)
    tiny.edit_json(tmp_path / "adapter_config.json", **narrowed)
    assert error_from_peft(llm, llama, tmp_path) < 2e-3


def test_an_adapters_template_and_end_token_serve_its_requests_alone(llm, llama, tmp_path):
    save_adapter(llama, tmp_path)
    shutil.copy(llama / "tokenizer.json", tmp_path)
    (tmp_path / "chat_template.jinja").write_text("Q: {{ messages[-1].content }}{{ eos_token }}")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|start|>"}))
    llm.load_adapter("own", tmp_path)
    start_only = SamplingParams(max_tokens=3, logit_bias={0: 100})
    tuned, base = llm.chat([ASKED] * 2, start_only, adapter=["own", None])
    assert (tuned.prompt, tuned.outputs[0].finish_reason) == ("Q: Hi<|start|>", "stop")
    assert (base.prompt[:13], base.outputs[0].finish_reason) == ("<|start|>user", "length")
    in_session = llm.session("own", adapter="own").send("Hi", start_only)
    assert in_session.prompt_token_ids == tuned.prompt_token_ids
