"""Llama; Mistral and Mixtral, which GGUF calls `llama` too; and SmolLM3."""

from warmline.weights.sources.gguf.architecture import DECODER, PERMUTED_QK, Architecture
from warmline.weights.sources.gguf.metadata import Fields, Metadata, decoder_fields


def _llama(m: Metadata) -> Fields:
    window = m.get("attention.sliding_window") or None
    fields = decoder_fields(m) | {"sliding_window": window}
    if not m.get("expert_count"):
        return fields | {"model_type": "mistral" if window else "llama"}
    experts = m.named(num_local_experts="expert_count", num_experts_per_tok="expert_used_count")
    return fields | experts | {"model_type": "mixtral"}


def _smollm3(m: Metadata) -> Fields:
    fields = decoder_fields(m) | m.named(no_rope_layers="attention.rope_pattern")
    return fields | {"model_type": "smollm3"}


_MIXTRAL = {
    "block_sparse_moe.gate": "ffn_gate_inp",
    "block_sparse_moe.experts.*.w1": "ffn_gate_exps",
    "block_sparse_moe.experts.*.w2": "ffn_down_exps",
    "block_sparse_moe.experts.*.w3": "ffn_up_exps",
}
LLAMA = Architecture(_llama, {**DECODER, **PERMUTED_QK, **_MIXTRAL})
SMOLLM3 = Architecture(_smollm3, {**DECODER, **PERMUTED_QK})
