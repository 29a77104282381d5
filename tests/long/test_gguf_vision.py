"""Vision towers as llama.cpp's converter writes them, from the checkout that LLAMA_CPP names."""

import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

import tiny
import vision
from converter import LLAMA_CPP, convert, convert_mmproj, needs_llama_cpp
from vision import asked, picture
from warmline import LLM, SamplingParams

pytestmark = needs_llama_cpp

SCORED = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0)
QUESTION = [asked("See ", picture(1, 90, 47), " and say what it is.")]
# An mmproj has no place for these, so they must be as in the published models.
PUBLISHED = {"gemma4": {"pooling_kernel_size": 3}, "qwen2_5_vl": {"window_size": 112}}


def logprobs(model, **options):
    with LLM(model, dtype="float32", threads=1, **options) as llm:
        (result,) = llm.chat(QUESTION, SCORED)
    pairs = zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
    return [scores[token].logprob for token, scores in pairs]


def with_published_names(file):
    """Which the converter knows, and transformers no longer writes."""
    tensors = load_file(file).items()
    save_file({n.replace("tower.", "tower.vision_model."): t for n, t in tensors}, file)


@pytest.mark.parametrize("name", vision.MODELS)
def test_an_mmproj_gives_what_its_checkpoint_does(name, vision_folder, tmp_path):
    folder = shutil.copytree(vision_folder(name), tmp_path / "model")
    tower = json.loads((folder / "config.json").read_text())["vision_config"]
    tiny.edit_json(folder / "config.json", vision_config=tower | PUBLISHED.get(name, {}))
    tiny.edit_json(folder / "preprocessor_config.json", image_seq_length=16)
    settings = {"max_soft_tokens": 40} if name == "gemma4" else {}
    settings |= {"size": vision.QWEN_PIXELS["size"]} if name.startswith("qwen") else {}
    expected = pytest.approx(logprobs(folder, mm_processor_kwargs=settings), abs=1e-3)
    if name == "gemma3":  # whose projection the converter always rounds to float16
        expected = pytest.approx(expected.expected, abs=5e-3)
        with_published_names(folder / "model.safetensors")
        assert logprobs(folder) == expected

    mmproj = convert_mmproj(folder, tmp_path / "mmproj-m-f32.gguf")
    assert logprobs(folder, mmproj=mmproj, mm_processor_kwargs=settings) == expected
    if name in ("qwen2_5_vl", "qwen3_vl"):  # whose text models have architectures of their own
        tiny.edit_json(folder / "config.json", vocab_size=vision.TEXT["vocab_size"])
        model = convert(folder, tmp_path / "m-f32.gguf")
        assert logprobs(model, mm_processor_kwargs=settings) == expected


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("gemma4", "google-gemma-4-31B-it"),
        ("qwen3_5", "Qwen3.5-4B"),
        ("mistral3", "mistralai-Ministral-3-14B-Reasoning-2512"),
        ("mistral3", "Mistral-Small-3.2-24B-Instruct-2506"),
    ],
)
def test_published_templates_place_a_users_image_and_a_tools(name, template, vision_folder):
    call = {"id": "a" * 9, "type": "function", "function": {"name": "look", "arguments": "{}"}}
    messages = [
        {"role": "system", "content": "Be brief."},
        *QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        asked("Seen: ", picture(2)) | {"role": "tool", "tool_call_id": call["id"]},
    ]
    source = (LLAMA_CPP / f"models/templates/{template}.jinja").read_text()
    with LLM(vision_folder(name), threads=1, chat_template=source) as llm:
        (result,) = llm.chat(messages, SamplingParams(max_tokens=1))
    token = vision.MODELS[name][2][0]
    assert all(token in half for half in result.prompt.split("Seen:"))
    assert "Seen:" in result.prompt
    assert "'type'" not in result.prompt
