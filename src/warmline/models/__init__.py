"""The model families, one file each, by their `model_type`."""

from dataclasses import replace
from types import MappingProxyType

from warmline.models import (
    gemma3,
    gemma4,
    gpt2,
    llama,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    smollm3,
)
from warmline.models.family import Config, Family

FAMILIES = MappingProxyType(
    {
        "gemma3_text": gemma3.FAMILY,
        "gemma4_text": gemma4.FAMILY,
        "gpt2": gpt2.FAMILY,
        "llama": llama.FAMILY,
        "mistral": mistral.FAMILY,
        "mixtral": mixtral.FAMILY,
        "phi3": phi3.FAMILY,
        "qwen2": qwen2.FAMILY,
        "qwen3": qwen3.FAMILY,
        "qwen3_5_moe_text": qwen3_5_moe.FAMILY,
        "qwen3_5_text": qwen3_5.FAMILY,
        "qwen3_moe": qwen3_moe.FAMILY,
        "smollm3": smollm3.FAMILY,
    }
)


def read_family(config: Config) -> tuple[Family, Config]:
    """The family, and its config with defaults filled in. For a composite, the text model's."""
    text = config
    if fields := config.section("text_config").fields:
        tied = {"tie_word_embeddings": True} if config.get("tie_word_embeddings") else {}
        text = replace(
            config, fields={"model_type": f"{config.get('model_type')}_text", **fields, **tied}
        )
    family = FAMILIES.get(str(text.get("model_type")))
    if family is None:
        raise text.refuse(
            "model_type", f"choose a model of a supported architecture: {', '.join(FAMILIES)}"
        )
    family.check(text)
    return family, replace(text, fields={**family.defaults, **text.fields})
