"""Qwen2, Qwen3 and Qwen3's mixtures."""

from warmline.weights.sources.gguf.architecture import DECODER, EXPERTS, Architecture
from warmline.weights.sources.gguf.metadata import Fields, Metadata, decoder_fields, expert_fields


def _qwen3_moe(m: Metadata) -> Fields:
    fields = {"model_type": "qwen3_moe", "norm_topk_prob": m.flag("expert_weights_norm", True)}
    return decoder_fields(m) | expert_fields(m) | fields


QWEN2 = Architecture(lambda m: decoder_fields(m) | {"model_type": "qwen2"}, DECODER)
QWEN3 = Architecture(lambda m: decoder_fields(m) | {"model_type": "qwen3"}, DECODER)
QWEN3_MOE = Architecture(_qwen3_moe, {**DECODER, **EXPERTS})
