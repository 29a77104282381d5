"""Qwen2 and Qwen3, dense and mixture."""

from warmline.weights.sources.gguf.architecture import DECODER, EXPERTS, Architecture
from warmline.weights.sources.gguf.architectures.qwen3_5 import SHARED_EXPERT
from warmline.weights.sources.gguf.metadata import Fields, Metadata, decoder_fields, expert_fields


def _qwen2_moe(m: Metadata) -> Fields:
    fields = decoder_fields(m) | expert_fields(m)
    dense = fields["intermediate_size"]  # early files have no other width
    return fields | {
        "model_type": "qwen2_moe",
        "norm_topk_prob": m.flag("expert_weights_norm", False),
        "qkv_bias": fields["attention_bias"],
        "shared_expert_intermediate_size": m.size("expert_shared_feed_forward_length", dense),
    }


def _qwen3_moe(m: Metadata) -> Fields:
    fields = {"model_type": "qwen3_moe", "norm_topk_prob": m.flag("expert_weights_norm", True)}
    return decoder_fields(m) | expert_fields(m) | fields


def _qwen3_vl(m: Metadata) -> Fields:
    m.get("n_deepstack_layers")  # which the mmproj says too
    return decoder_fields(m) | {"model_type": "qwen3_vl_text"}


QWEN2 = Architecture(lambda m: decoder_fields(m) | {"model_type": "qwen2"}, DECODER)
QWEN2_MOE = Architecture(_qwen2_moe, {**DECODER, **EXPERTS, **SHARED_EXPERT})
QWEN3 = Architecture(lambda m: decoder_fields(m) | {"model_type": "qwen3"}, DECODER)
QWEN3_VL = Architecture(_qwen3_vl, DECODER)
QWEN3_MOE = Architecture(_qwen3_moe, {**DECODER, **EXPERTS})
