"""The Mamba-2 hybrids: Granite 4 and Nemotron-H. A layer with no KV heads has no attention."""

from warmline.weights.sources.gguf.architecture import (
    DECODER,
    PERMUTED_QK,
    Architecture,
    Stored,
    Table,
)
from warmline.weights.sources.gguf.architectures.deepseek import DEEPSEEK_MOE, deepseek_moe_fields
from warmline.weights.sources.gguf.architectures.granite import GRANITE_EXPERTS, multipliers
from warmline.weights.sources.gguf.architectures.qwen3_5 import log_of_negated
from warmline.weights.sources.gguf.metadata import Fields, Metadata, decoder_fields


def _granite(m: Metadata) -> Fields:
    fields, kv_heads = decoder_fields(m), m.per_layer("attention.head_count_kv")
    shared = m.size("expert_shared_feed_forward_length", fields["intermediate_size"])
    own = {
        "model_type": "granitemoehybrid",
        "layer_types": ["attention" if heads else "mamba" for heads in kv_heads],
        "mamba_conv_bias": m.has_tensor("ssm_conv1d.bias"),
        "mamba_d_conv": m.size("ssm.conv_kernel"),
        "mamba_d_state": m.size("ssm.state_size"),
        "mamba_expand": m.size("ssm.inner_size") // fields["hidden_size"],
        "mamba_n_groups": m.size("ssm.group_count"),
        "mamba_n_heads": m.size("ssm.time_step_rank"),
        "mamba_proj_bias": m.has_tensor("ssm_in.bias"),
        "num_experts_per_tok": m.get("expert_used_count"),
        "num_local_experts": m.size("expert_count", 0, least=0),
        "position_embedding_type": "rope" if m.flag("rope.scaling.finetuned", True) else "nope",
        "shared_intermediate_size": shared,
    }
    return fields | multipliers(m, fields["head_dim"]) | own


def _nemotron(m: Metadata) -> Fields:
    heads, epsilon = m.size("ssm.time_step_rank"), m.get("attention.layer_norm_epsilon")
    feed_forward = "E" if m.get("expert_count") else "-"
    sizes = zip(*map(m.per_layer, ("attention.head_count_kv", "feed_forward_length")), strict=True)
    pattern = ["*" if kv_heads else feed_forward if width else "M" for kv_heads, width in sizes]
    own = {
        "model_type": "nemotron_h",
        "conv_kernel": m.size("ssm.conv_kernel"),
        "hybrid_override_pattern": "".join(pattern),
        "layer_norm_epsilon": m.get("attention.layer_norm_rms_epsilon", epsilon),
        "mamba_head_dim": m.size("ssm.inner_size") // heads,
        "mamba_num_heads": heads,
        "moe_latent_size": m.get("moe_latent_size") or m.inputs("ffn_latent_out.weight"),
        "moe_shared_expert_intermediate_size": m.get("expert_shared_feed_forward_length"),
        "n_groups": m.size("ssm.group_count"),
        "rope_parameters": {},  # the converter records some, but no layer has RoPE
        "ssm_state_size": m.size("ssm.state_size"),
        "use_bias": m.has_tensor("ssm_in.bias"),
        "use_conv_bias": m.has_tensor("ssm_conv1d.bias"),
    }
    return decoder_fields(m) | deepseek_moe_fields(m) | own


_MAMBA: Table = {
    "mamba.in_proj": "ssm_in",
    "mamba.conv1d": "ssm_conv1d",
    "mamba.A_log": Stored("ssm_a", values=log_of_negated),
    "mamba.dt_bias": "ssm_dt.bias",
    "mamba.D": "ssm_d",
    "mamba.norm": "ssm_norm",
    "mamba.out_proj": "ssm_out",
}
GRANITE_HYBRID = Architecture(
    _granite,
    {
        **DECODER,
        **PERMUTED_QK,
        **_MAMBA,
        **GRANITE_EXPERTS,
        "shared_mlp.input_linear": "ffn_gate_shexp+ffn_up_shexp|ffn_gate+ffn_up",
        "shared_mlp.output_linear": "ffn_down_shexp|ffn_down",
    },
)
# Whatever a layer holds, Nemotron calls it `mixer`.
_MIXERS: Table = {
    f"mixer.{name.partition('.')[2]}": stored
    for name, stored in {**DECODER, **PERMUTED_QK, **DEEPSEEK_MOE, **_MAMBA}.items()
    if name.startswith(("self_attn.", "mlp.", "mamba."))
}
NEMOTRON_H = Architecture(
    _nemotron,
    {
        **_MIXERS,
        "model.embeddings": "token_embd",
        "model.norm_f": "output_norm",
        "lm_head": "output",
        "norm": "attn_norm",
        # The second name of each is Ollama's.
        "mixer.fc1_latent_proj": "ffn_latent_down|ffn_latent_in",
        "mixer.fc2_latent_proj": "ffn_latent_up|ffn_latent_out",
    },
    pre_tokenizer="tekken",
)
