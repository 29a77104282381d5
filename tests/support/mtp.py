"""MTP layers as their publishers store them, each made of a one-layer model of transformers."""

import torch
from safetensors.torch import load_file, save_file

import tiny
from checks import all_tokens, bits, greedy, record_steps, reference_model
from warmline import LLM
from workloads import ALONE

QWEN = ["qwen3_5", "qwen3_5_moe", "qwen3_next"]
DEEPSEEK = ["deepseek_v3", "glm4_moe", "glm4_moe_lite"]


def donor_fields(name):
    if name in DEEPSEEK:
        lists = {"mlp_layer_types": ["sparse"]} if name == "glm4_moe_lite" else {}
        return {"num_hidden_layers": 1, "first_k_dense_replace": 0} | lists
    return {"num_hidden_layers": 1, "layer_types": ["full_attention"], "mlp_only_layers": []}


def add_mtp_layer(name, model, donor):
    """Returns the draft token that the layer should give after some tokens."""
    layer, target = reference_model(donor).model, reference_model(model)
    hidden, layers = target.config.hidden_size, target.config.num_hidden_layers
    fc, gains = 0.1 * torch.randn(hidden, 2 * hidden), 0.5 + 0.1 * torch.randn(2, hidden)
    tensors = load_file(model / "model.safetensors")
    if name in QWEN:
        own, prefix = "mtp.", "mtp.layers.0."
        parts = ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    else:
        own = prefix = f"model.layers.{layers}."
        parts = ("eh_proj", "enorm", "hnorm", "shared_head.norm")
        tensors[f"{own}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors[f"{own}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
        tiny.edit_json(model / "config.json", num_nextn_predict_layers=1)
    for part, tensor in zip(parts, (fc, *gains, layer.norm.weight), strict=True):
        tensors[f"{own}{part}.weight"] = tensor.detach().clone()
    for stored, tensor in load_file(donor / "model.safetensors").items():
        if part := stored.partition(".layers.0.")[2]:
            tensors[prefix + part] = tensor
    save_file(tensors, model / "model.safetensors", {"format": "pt"})

    @torch.no_grad()
    def draft(tokens):
        inputs = (
            target.model.embed_tokens(tokens[None, 1:]),
            target.model(tokens[None, :-1]).last_hidden_state,
        )
        normed = [
            torch.rms_norm(x, [hidden], gain + (name in QWEN), target.config.rms_norm_eps)
            for x, gain in zip(inputs, gains, strict=True)
        ]
        state = layer(inputs_embeds=torch.cat(normed, -1) @ fc.T).last_hidden_state
        return target.lm_head(state)[0, -1].argmax()

    return draft


def assert_drafts(model, draft, prompt):
    speculative = {"method": "mtp", "num_speculative_tokens": 1}
    with LLM(model, dtype="float32", threads=1, speculative_config=speculative) as llm:
        steps = record_steps(llm)
        (result,) = llm.generate(prompt, greedy(12, logprobs=1))
    with LLM(model, dtype="float32", **ALONE) as llm:
        assert bits(llm.generate(prompt, greedy(12, logprobs=1))[0]) == bits(result)
    checked = [torch.tensor(all_tokens(step, result)) for step in steps if step.drafts.any()]
    assert len(checked) > 5
    assert [draft(tokens[:-1]) for tokens in checked] == [tokens[-1] for tokens in checked]
