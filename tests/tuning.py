"""Random adapters, written by peft."""

import warnings

import peft
import torch

from checks import reference_model

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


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


def reference_adapter(model, folder):
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(reference_model(model), folder)
