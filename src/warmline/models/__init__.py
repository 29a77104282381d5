"""The model families, one file each, by their `model_type`."""

from dataclasses import replace
from difflib import get_close_matches
from types import MappingProxyType

from warmline.models import (
    bert,
    deepseek_v2,
    deepseek_v3,
    distilbert,
    gemma2,
    gemma3,
    gemma4,
    glm4,
    glm4_moe,
    glm4_moe_lite,
    gpt2,
    gpt_oss,
    granite,
    granitemoe,
    granitemoehybrid,
    lfm2,
    lfm2_moe,
    llama,
    ministral3,
    mistral,
    mixtral,
    modernbert,
    mpnet,
    nemotron_h,
    nomic_bert,
    olmo2,
    olmo3,
    phi3,
    qwen2,
    qwen2_moe,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
    roberta,
    smollm3,
)
from warmline.models.family import Config, Family

FAMILIES = MappingProxyType(
    {
        "bert": bert.FAMILY,
        "camembert": roberta.FAMILY,
        "deepseek_v2": deepseek_v2.FAMILY,
        "deepseek_v3": deepseek_v3.FAMILY,
        "distilbert": distilbert.FAMILY,
        "gemma2": gemma2.FAMILY,
        "gemma3_text": gemma3.FAMILY,
        "gemma4_text": gemma4.FAMILY,
        "gemma4_unified_text": gemma4.UNIFIED_FAMILY,
        "glm4": glm4.FAMILY,
        "glm4_moe": glm4_moe.FAMILY,
        "glm4_moe_lite": glm4_moe_lite.FAMILY,
        "gpt2": gpt2.FAMILY,
        "gpt_oss": gpt_oss.FAMILY,
        "granite": granite.FAMILY,
        "granitemoe": granitemoe.FAMILY,
        "granitemoehybrid": granitemoehybrid.FAMILY,
        "lfm2": lfm2.FAMILY,
        "lfm2_moe": lfm2_moe.FAMILY,
        "llama": llama.FAMILY,
        "ministral": mistral.FAMILY,
        "ministral3": ministral3.FAMILY,
        "mistral": mistral.FAMILY,
        "mixtral": mixtral.FAMILY,
        "modernbert": modernbert.FAMILY,
        "mpnet": mpnet.FAMILY,
        "nemotron_h": nemotron_h.FAMILY,
        "nomic_bert": nomic_bert.FAMILY,
        "olmo2": olmo2.FAMILY,
        "olmo3": olmo3.FAMILY,
        "phi3": phi3.FAMILY,
        "qwen2": qwen2.FAMILY,
        "qwen2_5_vl": qwen2.VL_FAMILY,
        "qwen2_5_vl_text": qwen2.VL_FAMILY,
        "qwen2_moe": qwen2_moe.FAMILY,
        "qwen3": qwen3.FAMILY,
        "qwen3_5_moe_text": qwen3_5_moe.FAMILY,
        "qwen3_5_text": qwen3_5.FAMILY,
        "qwen3_moe": qwen3_moe.FAMILY,
        "qwen3_next": qwen3_next.FAMILY,
        "qwen3_vl_text": qwen3.VL_FAMILY,
        "roberta": roberta.FAMILY,
        "smollm3": smollm3.FAMILY,
        "xlm-roberta": roberta.FAMILY,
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
        nearest = _nearest(str(text.get("model_type"))[:80])
        raise text.refuse(
            "model_type",
            f"that architecture is not supported. The nearest is {nearest}, of: "
            + ", ".join(FAMILIES),
        )
    family.check(text)
    return family, replace(text, fields={**family.defaults, **text.fields})


def _nearest(model_type: str) -> str:
    names = {name.removesuffix("_text"): name for name in FAMILIES}
    return names[get_close_matches(model_type.removesuffix("_text"), names, 1, cutoff=0)[0]]
