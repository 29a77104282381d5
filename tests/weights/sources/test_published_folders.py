"""Folders as publishers lay them out, where that is not what `save_pretrained` writes."""

import json
import random
from base64 import b64encode

import pytest
import transformers
from safetensors.numpy import load_file, save_file

import tiny
from checks import greedy, largest_error
from families import config_of
from warmline import LLM, LoadError
from warmline.inputs.calibration_text import DOCUMENT
from warmline.runtime.loader import ModelPlan
from warmline.runtime.options import Options

PROMPT = tiny.random_tokens(random.Random(0), 20)


def test_smolvlm_loads_its_text_model(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.Idefics3Config(
        text_config=config_of("llama").to_dict(),
        vision_config=vision | {"num_attention_heads": 2, "image_size": 32, "patch_size": 16},
        image_token_id=0,
    )
    kind = transformers.Idefics3ForConditionalGeneration
    tiny.save(tmp_path, kind, config)
    with LLM(tmp_path, dtype="float32", threads=1) as llm:
        (result,) = llm.generate(PROMPT, greedy(2, logprobs=5, prompt_logprobs=5))
    assert largest_error(result, kind.from_pretrained(tmp_path)) < 2e-3


def test_an_unknown_layout_blames_the_architecture_not_the_download(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file({f"thinker.{name}": t for name, t in tensors.items()}, folder / "model.safetensors")
    with pytest.raises(LoadError, match=r"architecture 'llama', with tensors such as thinker\."):
        ModelPlan(folder, Options())


def test_tekken_json_alone_gives_text_and_chat(folder):
    """tests/long/test_tekken.py compares real vocabularies with Mistral's own library."""
    words = [*(bytes([byte]) for byte in range(256)), b"Hi", b" t", b"he", b" the"]
    config = {"pattern": r" ?\p{L}+|[\s\S]", "default_num_special_tokens": 30, "version": "v7"}
    tekken = {
        "config": config | {"default_vocab_size": 290},
        "vocab": [{"rank": n, "token_bytes": b64encode(w).decode()} for n, w in enumerate(words)],
    }
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    (folder / "tekken.json").write_text(json.dumps(tekken))
    messages = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "Hi the"}]
    with LLM(folder, threads=1) as llm:
        (result,) = llm.chat(messages, greedy(1))
        tokenizer = llm._loaded.tokenizer
    assert result.prompt == "<s>[SYSTEM_PROMPT]Hi[/SYSTEM_PROMPT][INST]Hi the[/INST]"
    assert result.prompt_token_ids == [1, 17, 286, 18, 3, 286, 289, 4]
    assert tokenizer.decode(tokenizer.encode(DOCUMENT, add_special_tokens=False)) == DOCUMENT
    (folder / "tekken.json").write_text(json.dumps(tekken | {"vocab": [1]}))
    with pytest.raises(LoadError, match=r"tekken\.json can't be read"):
        ModelPlan(folder, Options())
