"""Gemma 2, 3 and 4, and EmbeddingGemma."""

from warmline.models.layers.decoder import FULL, SLIDING
from warmline.weights.sources.gguf.architecture import DECODER, Architecture, Table
from warmline.weights.sources.gguf.metadata import Fields, Metadata, decoder_fields, expert_fields


def layer_types(m: Metadata, period: int) -> list[str]:
    """The pattern is a flag for each layer, or a period whose last layer is the full one."""
    key = "attention.sliding_window_pattern"
    if not m.get("attention.sliding_window"):
        return [FULL] * m.layers
    if isinstance(m.get(key), list):
        return [SLIDING if slides else FULL for slides in m.per_layer(key)]
    return [SLIDING if (i + 1) % m.size(key, period) else FULL for i in range(m.layers)]


def _gemma2(m: Metadata) -> Fields:
    fields = decoder_fields(m) | m.named(
        attn_logit_softcapping="attn_logit_softcapping",
        final_logit_softcapping="final_logit_softcapping",
        sliding_window="attention.sliding_window",
    )
    # No key holds the attention's scale. Only the 27B's is not by its head size.
    by_hidden_size = fields["hidden_size"] / m.size("attention.head_count")
    scalar = by_hidden_size if m.layers == 46 else fields["head_dim"]
    return fields | {"model_type": "gemma2", "query_pre_attn_scalar": scalar}


def _shared_fields(m: Metadata) -> Fields:
    fields = decoder_fields(m) | m.named(sliding_window="attention.sliding_window")
    sliding = {"rope_type": "default", "rope_theta": m.number("rope.freq_base_swa", 1e4)}
    return fields | {
        "layer_types": layer_types(m, 6),
        "rope_parameters": {
            FULL: {"rope_theta": 1e6} | fields["rope_parameters"],
            SLIDING: sliding,
        },
        "final_logit_softcapping": m.get("final_logit_softcapping") or None,
    }


def _gemma3(m: Metadata) -> Fields:
    fields = _shared_fields(m)
    layers, hidden = fields["num_hidden_layers"], fields["hidden_size"]
    # Ollama's first files lack the RoPE scaling of the models that see, and soft-cap the others.
    if m.get("vision.block_count") and not m.get("rope.scaling.type"):
        fields["rope_parameters"][FULL] |= {"rope_type": "linear", "factor": 8.0}
    if (layers, hidden) in ((18, 640), (26, 1152)):
        fields["final_logit_softcapping"] = None
    # No key holds the attention's scale. Only the 27B's is not by its head size.
    scalar = hidden / m.size("attention.head_count") if layers == 62 else fields["head_dim"]
    return fields | {"model_type": "gemma3_text", "query_pre_attn_scalar": scalar}


def _embedding_gemma(m: Metadata) -> Fields:
    m.accept("attention.causal", False)
    return _gemma3(m) | {"use_bidirectional_attention": True}


def _gemma4(m: Metadata) -> Fields:
    fields = _shared_fields(m)
    is_full = [kind == FULL for kind in fields["layer_types"]]
    sliding_size = m.size("attention.key_length_swa")
    m.accept("attention.value_length_swa", sliding_size)
    m.accept("rope.dimension_count_swa", sliding_size)
    kv_heads, widths = m.per_layer("attention.head_count_kv"), m.per_layer("feed_forward_length")

    # Proportional RoPE is stored as divisors: 1 for a pair that rotates, and 1e30 for the rest.
    rope = fields["rope_parameters"][FULL]
    if factors := rope.get("long_factor"):
        rotating = factors.count(1)
        if min(factors[rotating:], default=1e30) < 1e29:
            raise m.refuse("rope.dimension_count", "its rope_freqs are not proportional RoPE")
        rope = {"rope_theta": rope["rope_theta"], "partial_rotary_factor": rotating / len(factors)}
    fields["rope_parameters"][FULL] = rope | {"rope_type": "proportional"}

    if per_layer_size := m.size("embedding_length_per_layer_input", 0, least=0):
        fields["vocab_size_per_layer_input"] = m.rows("per_layer_token_embd.weight")
    else:  # no key says so, but in the published models that lack those, images are bidirectional
        fields["use_bidirectional_attention"] = "vision"
    if m.get("expert_count"):
        fields |= expert_fields(m) | {"enable_moe_block": True}
        fields["top_k_experts"] = fields.pop("num_experts_per_tok")
    first_full = f"blk.{is_full.index(True) if True in is_full else 0}"
    return fields | {
        "model_type": "gemma4_text",
        "head_dim": sliding_size,
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            str(i): {"head_dim": fields["head_dim"], "num_key_value_heads": kv_heads[i]}
            for i in range(m.layers)
            if is_full[i]
        },
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "attention_k_eq_v": f"{first_full}.attn_k.weight" in m.tensors
        and f"{first_full}.attn_v.weight" not in m.tensors,
        "num_kv_shared_layers": m.size("attention.shared_kv_layers", 0, least=0),
        "hidden_size_per_layer_input": per_layer_size,
    }


SANDWICH_NORMS: Table = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_GEMMA4: Table = {
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale|ffn_gate_inp.per_expert_scale",
    "experts.*.gate_proj": "ffn_gate_exps",
    "experts.*.up_proj": "ffn_up_exps",
    "experts.*.down_proj": "ffn_down_exps",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}
GEMMA2 = Architecture(_gemma2, {**DECODER, **SANDWICH_NORMS})
GEMMA3 = Architecture(_gemma3, {**DECODER, **SANDWICH_NORMS})
EMBEDDING_GEMMA = Architecture(_embedding_gemma, GEMMA3.tensors)
GEMMA4 = Architecture(
    _gemma4,
    {**DECODER, **SANDWICH_NORMS, **_GEMMA4},
    spare=r"blk\.\d+\.attn_(k|v|k_norm)\.weight",  # of the layers that reuse keys and values
)
