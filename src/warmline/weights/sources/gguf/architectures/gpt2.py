"""GPT-2. The converter has transposed its matrices into the usual layout."""

from warmline.weights.sources.gguf.architecture import Architecture
from warmline.weights.sources.gguf.metadata import Fields, Metadata


def _config(m: Metadata) -> Fields:
    m.accept("attention.head_count_kv", m.size("attention.head_count"))
    return {
        "model_type": "gpt2",
        "vocab_size": m.rows("token_embd.weight"),
        "tie_word_embeddings": not m.has_tensor("output.weight"),
        "n_layer": m.layers,
        "n_embd": m.size("embedding_length"),
        "n_head": m.size("attention.head_count"),
        "n_inner": m.size("feed_forward_length"),
        "n_positions": m.size("context_length"),
        "layer_norm_epsilon": m.number("attention.layer_norm_epsilon"),
    }


_TENSORS = {
    "transformer.wte": "token_embd",
    "transformer.wpe": "position_embd",
    "transformer.ln_f": "output_norm",
    "lm_head": "output",
    "ln_1": "attn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "ln_2": "ffn_norm",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
GPT2 = Architecture(_config, _TENSORS, pre_tokenizer="gpt-2")
