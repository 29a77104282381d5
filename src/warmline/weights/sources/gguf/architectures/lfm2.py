"""LFM2, dense and mixture. A layer with no KV heads is a short convolution."""

from warmline.models.layers.decoder import FULL
from warmline.models.lfm2 import CONV
from warmline.weights.sources.gguf.architecture import DECODER, Architecture, Table
from warmline.weights.sources.gguf.architectures.deepseek import SIGMOID
from warmline.weights.sources.gguf.metadata import Fields, Metadata, decoder_fields, expert_fields


def _dense(m: Metadata) -> Fields:
    kv_heads = m.per_layer("attention.head_count_kv")
    return decoder_fields(m) | {
        "model_type": "lfm2",
        # Ollama's files may record the width from before it was adjusted.
        "intermediate_size": m.inputs("ffn_down.weight"),
        "block_auto_adjust_ff_dim": False,
        "conv_bias": m.has_tensor("shortconv.in_proj.bias"),
        "conv_L_cache": m.size("shortconv.l_cache"),
        "layer_types": [FULL if heads else CONV for heads in kv_heads],
        "norm_eps": m.get("attention.layer_norm_rms_epsilon"),
    }


def _moe(m: Metadata) -> Fields:
    m.accept("expert_gating_func", SIGMOID)
    own = {
        "model_type": "lfm2_moe",
        "norm_topk_prob": m.flag("expert_weights_norm", True),
        "num_dense_layers": m.size("leading_dense_block_count", 0, least=0),
        "routed_scaling_factor": m.get("expert_weights_scale") or 1,
        "use_expert_bias": m.has_tensor("exp_probs_b.bias"),
    }
    return _dense(m) | expert_fields(m) | own


_TENSORS: Table = {
    **DECODER,
    "model.embedding_norm": "token_embd_norm|output_norm",
    "operator_norm": "attn_norm",
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "self_attn.out_proj": "attn_output",
    "conv.in_proj": "shortconv.in_proj",
    "conv.conv": "shortconv.conv",
    "conv.out_proj": "shortconv.out_proj",
    "ffn_norm": "ffn_norm",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w2": "ffn_down",
    "feed_forward.w3": "ffn_up",
    "feed_forward.gate": "ffn_gate_inp",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    "feed_forward.experts.*.w1": "ffn_gate_exps",
    "feed_forward.experts.*.w2": "ffn_down_exps",
    "feed_forward.experts.*.w3": "ffn_up_exps",
}
DENSE = Architecture(_dense, _TENSORS, pre_tokenizer="lfm2")
MOE = Architecture(_moe, _TENSORS, pre_tokenizer="lfm2")
