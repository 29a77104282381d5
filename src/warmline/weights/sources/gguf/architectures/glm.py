"""GLM-4-0414, and the GLM-4.5 mixtures with their MTP layer."""

from warmline.weights.sources.gguf.architecture import DECODER, Architecture
from warmline.weights.sources.gguf.architectures.deepseek import (
    DEEPSEEK_MOE,
    MTP,
    deepseek_moe_fields,
)
from warmline.weights.sources.gguf.metadata import Fields, Metadata, decoder_fields


def _glm4(m: Metadata) -> Fields:
    if m.get("rope.dimension_sections"):  # for which the converter permutes q and k
        raise m.refuse("rope.dimension_sections", "GLM-4's vision models are not supported")
    fields = decoder_fields(m)
    if not m.get("rope.dimension_count"):  # the first files of GLM-4-0414
        fields["rope_parameters"]["partial_rotary_factor"] = 0.5
    return fields | {"model_type": "glm4"}


def _glm4_moe(m: Metadata) -> Fields:
    fields = {"model_type": "glm4_moe", "use_qk_norm": m.has_tensor("attn_q_norm.weight")}
    return decoder_fields(m) | deepseek_moe_fields(m) | fields


GLM4 = Architecture(
    _glm4,
    {
        **DECODER,
        "post_self_attn_layernorm": "post_attention_norm",
        "mlp.gate_up_proj": "ffn_up",
        "post_mlp_layernorm": "post_ffw_norm",
    },
)
GLM4_MOE = Architecture(
    _glm4_moe,
    {**DECODER, **DEEPSEEK_MOE, **MTP, "post_attention_layernorm": "post_attention_norm"},
)
