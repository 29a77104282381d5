"""Checkpoints laid out as their publishers' are, which `save_pretrained` does not reproduce."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import tiny
from checks import greedy, largest_error, reference_model
from families import save_family
from warmline import LLM

PROMPT = tiny.random_tokens(random.Random(0), 50)
SCORED = greedy(3, logprobs=5, prompt_logprobs=5)


def save_shards(tensors, folder, names):
    (folder / "model.safetensors").unlink()
    places = {tensor: names[at % len(names)] for at, tensor in enumerate(tensors)}
    for name in names:
        save_file({key: tensors[key] for key in tensors if places[key] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def test_gpt_oss_with_mxfp4_experts_in_shards_numbered_from_0(tmp_path):
    floats = save_family("gpt_oss", tmp_path / "floats", hidden_size=64, intermediate_size=96)
    decoded = load_file(floats / "model.safetensors")
    published = dict(decoded)
    for name in [name for name in decoded if name.endswith("_proj")]:
        experts, inputs, outputs = published.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        blocks = published[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        scales = published[f"{name}_scales"] = torch.randint(121, 124, shape, dtype=torch.uint8)
        decoded[name] = convert_moe_packed_tensors(blocks, scales).float().contiguous()
    save_file(decoded, floats / "model.safetensors")
    model = shutil.copytree(floats, tmp_path / "published")
    save_shards(published, model, [f"model-0000{i}-of-00002.safetensors" for i in range(3)])
    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    scheme = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    tiny.edit_json(model / "config.json", quantization_config=scheme)

    reference = reference_model(floats)
    with LLM(model, dtype="float32") as llm:
        assert largest_error(llm.generate(PROMPT, SCORED)[0], reference) < 5e-3
    with LLM(model) as llm:
        assert {dtype for name, dtype in llm.precision_plan.items() if "*" in name} == {"mxfp4"}
        assert len(llm.generate(PROMPT, SCORED)[0].outputs[0].token_ids) == 3


@pytest.mark.parametrize(
    ("name", "outer", "prefix", "head"),
    [
        ("mistral", "mistral3", "language_model.model.", "language_model.lm_head."),
        ("ministral3", "mistral3", "language_model.model.", "language_model.lm_head."),
        ("gemma4_large", "gemma4", "model.language_model.", "lm_head."),
        ("gemma4_unified", "gemma4_unified", "model.language_model.", "lm_head."),
    ],
)
def test_a_text_model_beside_a_vision_tower(name, outer, prefix, head, family_folder, tmp_path):
    text = family_folder(name)
    model = shutil.copytree(text, tmp_path / "model")
    tensors = {
        key.replace("model.", prefix, 1).replace("lm_head.", head): values
        for key, values in load_file(text / "model.safetensors").items()
    }
    tensors["vision_tower.patch_conv.weight"] = torch.zeros(4)
    save_shards(tensors, model, [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)])
    fields = {"model_type": outer, "text_config": json.loads((text / "config.json").read_text())}
    (model / "config.json").write_text(json.dumps(fields))
    with LLM(model, dtype="float32") as llm:
        assert largest_error(llm.generate(PROMPT, SCORED)[0], reference_model(text)) < 5e-3
