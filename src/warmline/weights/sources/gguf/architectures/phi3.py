"""Phi-3, Phi-3.5 and Phi-4, whose fused projections are stored as they are."""

from warmline.weights.sources.gguf.architecture import DECODER, Architecture
from warmline.weights.sources.gguf.metadata import Fields, Metadata, decoder_fields


def _config(m: Metadata) -> Fields:
    window = m.get("attention.sliding_window") or None
    return decoder_fields(m) | {"model_type": "phi3", "sliding_window": window}


PHI3 = Architecture(
    _config, {**DECODER, "self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}
)
