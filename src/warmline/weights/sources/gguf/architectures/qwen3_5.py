"""Qwen3.5, dense and mixture, with its MTP head."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmline.models.family import Config
from warmline.models.layers.decoder import FULL
from warmline.weights.sources.gguf.architecture import DECODER, EXPERTS, Architecture, Stored, Table
from warmline.weights.sources.gguf.metadata import Fields, Metadata, decoder_fields, expert_fields


def linear_attention_fields(m: Metadata) -> Fields:
    period, value_heads = m.size("full_attention_interval", 4), m.size("ssm.time_step_rank")
    is_recurrent = [(i + 1) % period for i in range(m.layers)]
    if m.get("attention.recurrent_layers"):
        is_recurrent = m.per_layer("attention.recurrent_layers")
    elif 0 in (kv_heads := m.per_layer("attention.head_count_kv")):  # as Ollama marks them
        is_recurrent = [not heads for heads in kv_heads]
    return {
        "layer_types": ["linear_attention" if recurs else FULL for recurs in is_recurrent],
        "linear_conv_kernel_dim": m.size("ssm.conv_kernel"),
        "linear_key_head_dim": m.size("ssm.state_size"),
        "linear_num_key_heads": m.size("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": m.size("ssm.inner_size") // value_heads,
    }


def _dense(m: Metadata) -> Fields:
    return decoder_fields(m) | linear_attention_fields(m) | {"model_type": "qwen3_5_text"}


def _moe(m: Metadata) -> Fields:
    m.accept("expert_weights_norm", True)
    shared = m.named(shared_expert_intermediate_size="expert_shared_feed_forward_length")
    return _dense(m) | expert_fields(m) | shared | {"model_type": "qwen3_5_moe_text"}


def _value_heads(config: Config, size: int) -> NDArray[Any]:
    """transformers keeps a key head's value heads together. GGML deals them out in rounds."""
    key_heads, heads = config.size("linear_num_key_heads"), config.size("linear_num_value_heads")
    return np.arange(size).reshape(heads // key_heads, key_heads, -1).transpose(1, 0, 2).ravel()


def _qkv(config: Config, size: int) -> NDArray[Any]:
    first = 2 * config.size("linear_num_key_heads") * config.size("linear_key_head_dim")
    return np.concatenate([np.arange(first), first + _value_heads(config, size - first)])


def log_of_negated(stored: NDArray[np.float32]) -> NDArray[np.float32]:
    """The converter stores -exp(A_log). In float64, which rounds alike on every machine."""
    return np.log(-stored.astype(np.float64)).astype(np.float32)


_TENSORS: Table = {
    **DECODER,
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": Stored("attn_qkv", rows=_qkv),
    "linear_attn.in_proj_z": Stored("attn_gate", rows=_value_heads),
    "linear_attn.in_proj_a": Stored("ssm_alpha", rows=_value_heads),
    "linear_attn.in_proj_b": Stored("ssm_beta", rows=_value_heads),
    "linear_attn.conv1d": Stored("ssm_conv1d", rows=_qkv),
    "linear_attn.A_log": Stored("ssm_a", rows=_value_heads, values=log_of_negated),
    "linear_attn.dt_bias": Stored("ssm_dt.bias|ssm_dt", rows=_value_heads),
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": Stored("ssm_out", columns=_value_heads),
    "mtp.fc": "nextn.eh_proj",
    "mtp.pre_fc_norm_embedding": "nextn.enorm",
    "mtp.pre_fc_norm_hidden": "nextn.hnorm",
    "mtp.norm": "nextn.shared_head_norm",
    "mtp.embed_tokens": "nextn.embed_tokens",
    "mtp.lm_head": "nextn.shared_head_head",
}
SHARED_EXPERT: Table = {
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
}
DENSE = Architecture(_dense, _TENSORS, pre_tokenizer="qwen35")
MOE = Architecture(_moe, {**_TENSORS, **EXPERTS, **SHARED_EXPERT}, pre_tokenizer="qwen35")
