"""Granite 3, dense and mixture, and the Granite 4 models that have no Mamba layers."""

from warmline.weights.sources.gguf.architecture import DECODER, PERMUTED_QK, Architecture, Table
from warmline.weights.sources.gguf.metadata import Fields, Metadata, decoder_fields


def multipliers(m: Metadata, head_size: int) -> Fields:
    """llama.cpp takes a multiplier of 0 as absent."""
    return {
        "attention_multiplier": m.get("attention.scale") or head_size**-0.5,
        "embedding_multiplier": m.get("embedding_scale") or 1,
        "logits_scaling": m.get("logit_scale") or 1,
        "residual_multiplier": m.get("residual_scale") or 1,
    }


def _granite(m: Metadata) -> Fields:
    fields = decoder_fields(m)
    fields |= multipliers(m, fields["head_dim"])
    if not m.flag("rope.scaling.finetuned", True):  # Granite's switch for RoPE
        raise m.refuse("rope.scaling.finetuned", "only Granite's hybrids run without RoPE")
    # Granite 4 records the sizes of Mamba layers even if it has none.
    for key in ("conv_kernel", "group_count", "inner_size", "state_size", "time_step_rank"):
        m.get(f"ssm.{key}")
    if not m.get("expert_count"):
        m.accept("expert_shared_feed_forward_length", fields["intermediate_size"])
        return fields | {"model_type": "granite"}
    experts = m.named(num_local_experts="expert_count", num_experts_per_tok="expert_used_count")
    return fields | experts | {"model_type": "granitemoe"}


GRANITE_EXPERTS: Table = {
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "block_sparse_moe.experts.*.gate_proj": "ffn_gate_exps",
    "block_sparse_moe.experts.*.up_proj": "ffn_up_exps",
    "block_sparse_moe.experts.*.down_proj": "ffn_down_exps",
}
GRANITE = Architecture(_granite, {**DECODER, **PERMUTED_QK, **GRANITE_EXPERTS})
