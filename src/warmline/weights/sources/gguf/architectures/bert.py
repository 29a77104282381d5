"""Encoders. BERT, RoBERTa and DistilBERT share one architecture, and differ in their tensors."""

from warmline.errors import LoadError
from warmline.models.layers.decoder import FULL, SLIDING
from warmline.weights.sources.gguf.architecture import Architecture, Table
from warmline.weights.sources.gguf.metadata import Fields, Metadata
from warmline.weights.sources.gguf.pooling import MODES


def _encoder_fields(m: Metadata) -> Fields:
    heads, hidden = m.size("attention.head_count"), m.size("embedding_length")
    m.accept("attention.causal", False)
    m.accept("attention.head_count_kv", heads)
    m.accept("rope.scaling.type", "none")
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        m.accept(key, hidden // heads)
    # The converter files ModernBERT's under either key.
    epsilon = m.number("attention.layer_norm_epsilon", m.get("attention.layer_norm_rms_epsilon"))
    types = m.tensors.get("token_types.weight")  # a single row may have lost its axis
    return {
        "vocab_size": m.rows("token_embd.weight"),
        "hidden_size": hidden,
        "num_hidden_layers": m.layers,
        "num_attention_heads": heads,
        "intermediate_size": m.size("feed_forward_length"),
        "max_position_embeddings": m.size("context_length"),
        "type_vocab_size": 0 if types is None else types.shape[0] if types.shape[1:] else 1,
        "layer_norm_eps": epsilon,
    }


def _bert(m: Metadata) -> Fields:
    fields = _encoder_fields(m)
    if m.has_tensor("cls.weight") != m.has_tensor("cls.output.weight"):
        raise LoadError(
            "this GGUF has only one of its classifier's two layers, since llama.cpp's converter "
            "drops BERT's pooler; its scores would be wrong, so name the original model"
        )
    if not fields["type_vocab_size"]:
        return fields | {"model_type": "distilbert"}
    if m.has_tensor("cls.weight"):  # the converter has cut off the positions that are never used
        return fields | {"model_type": "xlm-roberta", "pad_token_id": -1}
    return fields | {"model_type": "bert"}


def _nomic_bert(m: Metadata) -> Fields:
    return _encoder_fields(m) | {"model_type": "nomic_bert"} | m.named(rope_theta="rope.freq_base")


def _modernbert(m: Metadata) -> Fields:
    fields = _encoder_fields(m) | m.named(
        global_rope_theta="rope.freq_base",
        local_rope_theta="rope.freq_base_swa",
        local_attention="attention.sliding_window",
        hidden_activation="hidden_activation",
        classifier_activation="classifier.activation",
    )
    pattern = "attention.sliding_window_pattern"
    if isinstance(m.get(pattern), list):
        fields["layer_types"] = [SLIDING if slides else FULL for slides in m.per_layer(pattern)]
    else:
        fields["global_attn_every_n_layers"] = m.size(pattern, 3)
    return fields | {
        "model_type": "modernbert",
        "norm_eps": fields["layer_norm_eps"],
        "classifier_pooling": MODES[m.size("classifier.pooling_type", 1, most=2)],
        "classifier_bias": m.has_tensor("cls.bias"),
    }


_EMBEDDINGS = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.LayerNorm": "token_embd_norm",
    "emb_ln": "token_embd_norm",
}
_LAYER = {  # BERT's name, and DistilBERT's
    "attn_q": ("attention.self.query", "attention.q_lin"),
    "attn_k": ("attention.self.key", "attention.k_lin"),
    "attn_v": ("attention.self.value", "attention.v_lin"),
    "attn_output": ("attention.output.dense", "attention.out_lin"),
    "attn_output_norm": ("attention.output.LayerNorm", "sa_layer_norm"),
    "ffn_up": ("intermediate.dense", "ffn.lin1"),
    "ffn_down": ("output.dense", "ffn.lin2"),
    "layer_output_norm": ("output.LayerNorm", "output_layer_norm"),
    "cls": ("classifier.dense", "pre_classifier"),
    "cls.output": ("classifier.out_proj", "classifier"),
}


def _embeddings(*prefixes: str) -> Table:
    return {f"{p}.{name}": stored for p in prefixes for name, stored in _EMBEDDINGS.items()}


_BERT = {name: stored for stored, names in _LAYER.items() for name in names}
_NOMIC_BERT = {
    "attn.Wqkv": "attn_qkv",
    "attn.out_proj": "attn_output",
    "norm1": "attn_output_norm",
    "mlp.fc11": "ffn_up",
    "mlp.fc12": "ffn_gate",
    "mlp.fc2": "ffn_down",
    "norm2": "layer_output_norm",
}
_MODERNBERT = {
    "model.embeddings.tok_embeddings": "token_embd",
    "model.embeddings.norm": "token_embd_norm",
    "model.final_norm": "output_norm",
    "attn_norm": "attn_norm",
    "attn.Wqkv": "attn_qkv",
    "attn.Wo": "attn_output",
    "mlp_norm": "ffn_norm",
    "mlp.Wi": "ffn_up",
    "mlp.Wo": "ffn_down",
    "head.dense": "cls",
    "head.norm": "cls.norm",
    "classifier": "cls.output",
}
BERT = Architecture(_bert, {**_embeddings("bert", "roberta", "distilbert"), **_BERT})
NOMIC_BERT = Architecture(_nomic_bert, {**_embeddings("nomic_bert"), **_NOMIC_BERT})
MODERNBERT = Architecture(_modernbert, _MODERNBERT, spare=r"cls(\.norm)?\.\w+|output\.\w+")
