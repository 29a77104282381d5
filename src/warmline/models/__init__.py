"""The model families, one file each, by their `model_type`."""

from dataclasses import replace
from types import MappingProxyType

from warmline.models import (
    gemma2,
    gemma3,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    granitemoe,
    llama,
    ministral3,
    mistral,
    mixtral,
    olmo2,
    olmo3,
    phi3,
    qwen2,
    qwen2_moe,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    smollm3,
)
from warmline.models.family import Config, Family

FAMILIES = MappingProxyType(
    {
        "gemma2": gemma2.FAMILY,
        "gemma3_text": gemma3.FAMILY,
        "gemma4_text": gemma4.FAMILY,
        "gemma4_unified_text": gemma4.UNIFIED_FAMILY,
        "gpt2": gpt2.FAMILY,
        "gpt_oss": gpt_oss.FAMILY,
        "granite": granite.FAMILY,
        "granitemoe": granitemoe.FAMILY,
        "llama": llama.FAMILY,
        "ministral": mistral.FAMILY,
        "ministral3": ministral3.FAMILY,
        "mistral": mistral.FAMILY,
        "mixtral": mixtral.FAMILY,
        "olmo2": olmo2.FAMILY,
        "olmo3": olmo3.FAMILY,
        "phi3": phi3.FAMILY,
        "qwen2": qwen2.FAMILY,
        "qwen2_moe": qwen2_moe.FAMILY,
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
