"""Random adapters, written by peft."""

import warnings

import peft
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from checks import reference_model

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
ENDS = ["embed_tokens", "lm_head", "q_proj"]
STACKS = ["experts.gate_up_proj", "experts.up_proj", "experts.down_proj"]
KINDS = {
    "plain": ("llama", {}),
    "all linears": ("llama", {"target_modules": "all-linear", "r": 37}),
    "rslora": ("llama", {"use_rslora": True, "r": 3}),
    "dora": ("llama", {"use_dora": True, "target_modules": "all-linear"}),
    "patterns": (
        "llama",
        {
            "target_modules": ATTENTION,
            "rank_pattern": {"k_proj": 2, r"^model\.layers\.1\.self_attn\.o_proj": 17},
            "alpha_pattern": {"layers.0.self_attn.q_proj": 40, "proj": 1, "o_proj": 3},
        },
    ),
    "some layers": ("llama", {"layers_to_transform": [1]}),
    "embedding and head": ("llama", {"target_modules": ENDS}),
    "tied embedding and head": ("tied", {"target_modules": ENDS}),
    "tied adapters": ("tied", {"target_modules": ENDS, "ensure_weight_tying": True}),
    "dora on the embedding": ("llama", {"target_modules": ENDS, "use_dora": True}),
    "saved modules": ("llama", {"modules_to_save": ["embed_tokens", "lm_head", "norm", "mlp"]}),
    "a saved head, untied": ("tied", {"modules_to_save": ["lm_head"]}),
    "saved and tied": ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "lora bias": ("gpt2", {"lora_bias": True}),
    "gpt2": ("gpt2", {"target_modules": ["c_attn", "c_proj", "c_fc", "wpe"]}),
    "gpt2 dora and biases": ("gpt2", {"use_dora": True, "bias": "all"}),
    "gpt2 biases saved twice": ("gpt2", {"modules_to_save": ["ln_f", "c_fc"], "bias": "all"}),
    "gpt2 saved weights": ("gpt2", {"modules_to_save": ["c_proj"], "use_dora": True}),
    "gpt2 saved modules": ("gpt2", {"modules_to_save": ["ln_1", "c_fc"], "bias": "lora_only"}),
}


def save_adapter(model, folder, seed=0, size=0.1, **settings):
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        config = peft.LoraConfig(**{"task_type": "CAUSAL_LM", "lora_alpha": 12} | settings)
        tuned = peft.get_peft_model(reference_model(model), config)
        with torch.no_grad():
            for parameter in tuned.parameters():  # a fresh adapter changes nothing
                if parameter.requires_grad:
                    parameter.add_(size * torch.randn_like(parameter))
        tuned.save_pretrained(folder)
    return folder


def is_mixture(model):
    with safe_open(model / "model.safetensors", "np") as file:
        return any(".experts." in name or ".input_linear." in name for name in list(file.keys()))


def save_per_expert_adapter(model, folder, projections, rank=3):
    """As peft saved them when transformers 4 had a module for each expert."""
    peft.LoraConfig(r=rank, lora_alpha=12, target_modules=projections).save_pretrained(folder)
    torch.manual_seed(0)
    tensors = {}
    for name, weight in load_file(model / "model.safetensors").items():
        if (module := name.removesuffix(".weight")).rpartition(".")[2] in projections:
            key, (outputs, inputs) = f"base_model.model.{module}", weight.shape
            tensors[f"{key}.lora_A.weight"] = 0.1 * torch.randn(rank, inputs)
            tensors[f"{key}.lora_B.weight"] = 0.1 * torch.randn(outputs, rank)
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def reference_adapter(model, folder):
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(reference_model(model), folder)
