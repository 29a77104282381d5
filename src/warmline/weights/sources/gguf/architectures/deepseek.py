"""DeepSeek-V2 and V3, and GLM-4.7-Flash, which llama.cpp all calls `deepseek2`."""

from warmline.weights.sources.gguf.architecture import DECODER, EXPERTS, Architecture, Table
from warmline.weights.sources.gguf.architectures import qwen3_5
from warmline.weights.sources.gguf.metadata import Fields, Metadata, decoder_fields, rope_parameters

SOFTMAX, SIGMOID = 1, 2  # values of expert_gating_func


def deepseek_moe_fields(m: Metadata) -> Fields:
    has_bias = m.has_tensor("exp_probs_b.bias")
    # The first files of GLM-4.7-Flash name no function. Only sigmoid routers have the bias.
    function = m.get("expert_gating_func") or (SIGMOID if has_bias else SOFTMAX)
    if function not in (SOFTMAX, SIGMOID):
        raise m.refuse("expert_gating_func", "the supported ones are softmax and sigmoid")
    return {
        "first_k_dense_replace": m.size("leading_dense_block_count", 0, least=0),
        "moe_intermediate_size": m.uniform("expert_feed_forward_length"),
        "n_group": m.get("expert_group_count") or 1,
        "n_routed_experts": m.get("expert_count"),
        "n_shared_experts": m.size("expert_shared_count", 0, least=0),
        "norm_topk_prob": m.flag("expert_weights_norm", False),
        "num_experts_per_tok": m.get("expert_used_count"),
        "routed_scaling_factor": m.get("expert_weights_scale") or 1,
        "scoring_func": "sigmoid" if function == SIGMOID else "softmax",
        "topk_group": m.get("expert_group_used_count") or 1,
        "topk_method": "noaux_tc" if has_bias else "group_limited_greedy",
    }


def _head_size(m: Metadata, key: str) -> int:
    """The plain key has it in files from before kv_b_proj was split, and in Ollama's of GLM."""
    plain = m.size(key)
    of_mla = m.size(f"{key}_mla", plain)
    return plain if m.architecture == "glm4moelite" else of_mla


def _deepseek2(m: Metadata) -> Fields:
    rope_size = m.size("rope.dimension_count", most=4096)
    rope = rope_parameters(m, rope_size)
    if m.get("rope.scaling.yarn_log_multiplier"):
        mscale = m.number("rope.scaling.yarn_log_multiplier") / 0.1
        rope |= {"mscale": mscale, "mscale_all_dim": mscale}
    key_size, value_size = (_head_size(m, f"attention.{part}_length") for part in ("key", "value"))
    attention = {
        "attention_bias": m.has_tensor("attn_kv_a_mqa.bias"),
        "kv_lora_rank": m.size("attention.kv_lora_rank"),
        "q_lora_rank": m.get("attention.q_lora_rank"),
        "qk_nope_head_dim": key_size - rope_size,
        "qk_rope_head_dim": rope_size,
        "rope_parameters": rope,
        "v_head_dim": value_size,
    }
    return decoder_fields(m) | deepseek_moe_fields(m) | attention | {"model_type": "deepseek_v3"}


DEEPSEEK_MOE: Table = {
    **EXPERTS,
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.shared_experts.gate_proj": "ffn_gate_shexp",
    "mlp.shared_experts.up_proj": "ffn_up_shexp",
    "mlp.shared_experts.down_proj": "ffn_down_shexp",
}
# A draft head knows every MTP layer's tensors by Qwen's names.
MTP: Table = {key: name for key, name in qwen3_5.DENSE.tensors.items() if key.startswith("mtp.")}
_MLA: Table = {
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
    "self_attn.k_b_proj.*": "attn_k_b",
    "self_attn.v_b_proj.*": "attn_v_b",
}
# Some files have kv_b_proj both whole and split.
DEEPSEEK2 = Architecture(
    _deepseek2, {**DECODER, **_MLA, **DEEPSEEK_MOE, **MTP}, spare=r"blk\.\d+\.attn_kv_b\.weight"
)
