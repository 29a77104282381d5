"""From an mmproj's metadata and tensor names to transformers', for each type of projector."""

from collections.abc import Callable, Mapping
from typing import Any

from warmline.models.family import Config
from warmline.weights.sources.gguf.metadata import Fields, Metadata

Keys = Mapping[str, Any]  # all of the file's
Configs = tuple[Fields, Fields]  # config.json, and the image processor's settings


def _by_our_names(table: Mapping[str, str]) -> Mapping[str, str]:
    return {ours: theirs for theirs, names in table.items() for ours in names.split()}


MODULES = _by_our_names(
    {
        "v.patch_embd": "vision_model.embeddings.patch_embedding visual.patch_embed.proj "
        "vision_tower.embeddings.patch_embedding vision_tower.patch_conv "
        "vision_tower.patch_embedder.input_proj",
        "v.position_embd": "vision_model.embeddings.position_embedding visual.pos_embed "
        "vision_tower.embeddings.position_embedding",
        "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
        "v.pre_ln": "vision_tower.ln_pre",
        "v.post_ln": "vision_model.post_layernorm vision_tower.post_layernorm "
        "visual.merger.ln_q visual.merger.norm",
        "v.std_bias": "vision_tower.std_bias",
        "v.std_scale": "vision_tower.std_scale",
        "mm.model.fc": "connector.modality_projection.proj",
        "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
        "mm.input_projection": "multi_modal_projector.mm_input_projection "
        "embed_vision.embedding_projection",
        "mm.input_norm": "multi_modal_projector.norm",
        "mm.patch_merger": "multi_modal_projector.patch_merger.merging_layer",
        "mm.0": "visual.merger.mlp.0 visual.merger.linear_fc1",
        "mm.1": "multi_modal_projector.linear_1",
        "mm.2": "visual.merger.mlp.2 visual.merger.linear_fc2 multi_modal_projector.linear_2",
    }
)
LAYER_MODULES = _by_our_names(
    {
        "ln1": "layer_norm1 norm1 attention_norm input_layernorm",
        "ln2": "layer_norm2 norm2 ffn_norm pre_feedforward_layernorm",
        "attn_post_norm": "post_attention_layernorm",
        "ffn_post_norm": "post_feedforward_layernorm",
        "attn_qkv|attn_q+attn_k+attn_v": "attn.qkv",
        "attn_q": "self_attn.q_proj attention.q_proj",
        "attn_k": "self_attn.k_proj attention.k_proj",
        "attn_v": "self_attn.v_proj attention.v_proj",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "attn_out": "self_attn.out_proj self_attn.o_proj attention.o_proj attn.proj",
        "ffn_gate": "mlp.gate_proj feed_forward.gate_proj",
        "ffn_up": "mlp.fc1 mlp.linear_fc1 mlp.up_proj feed_forward.up_proj",
        "ffn_down": "mlp.fc2 mlp.linear_fc2 mlp.down_proj feed_forward.down_proj",
    }
)


def _configs(m: Metadata, model: Fields, vision: Fields, processor: Fields) -> Configs:
    hidden, layers = m.size("embedding_length"), m.size("block_count")
    # Some files give the wrong width, or name the two matrices the other way round.
    inner = {m.rows(f"v.blk.0.ffn_{way}.weight") for way in ("up", "down")} - {hidden}
    common = {
        "hidden_size": hidden,
        "intermediate_size": max(inner, default=hidden),
        **dict.fromkeys(("num_hidden_layers", "depth"), layers),
        **dict.fromkeys(("num_attention_heads", "num_heads"), m.size("attention.head_count")),
        **m.named(image_size="image_size", patch_size="patch_size"),
        **m.named(layer_norm_eps="attention.layer_norm_epsilon"),
    }
    colours = m.named(image_mean="image_mean", image_std="image_std")
    return model | {"vision_config": common | vision}, colours | processor


def _idefics3(m: Metadata, keys: Keys, text: Config) -> Configs:
    model = {"model_type": "idefics3", "scale_factor": m.size("projector.scale_factor", 2)}
    tile = m.size("image_size")
    sizes = {"max_image_size": tile, "size": m.size("preproc_image_size", 4 * tile)}
    return _configs(m, model, {}, {name: {"longest_edge": n} for name, n in sizes.items()})


def _gemma3(m: Metadata, keys: Keys, text: Config) -> Configs:
    side = m.size("image_size") // m.size("patch_size") // m.size("projector.scale_factor", 4)
    return _configs(m, {"model_type": "gemma3", "mm_tokens_per_image": side**2}, {}, {})


def _gemma4(m: Metadata, keys: Keys, text: Config) -> Configs:
    head_size = m.rows("v.blk.0.attn_q_norm.weight")
    table = m.tensors.get("v.position_embd.weight")
    vision = {
        "head_dim": head_size,
        "num_key_value_heads": m.rows("v.blk.0.attn_k.weight") // head_size,
        "pooling_kernel_size": m.size("projector.scale_factor", 3),
        "position_embedding_size": table.shape[1] if table and table.shape[1:] else None,
        "use_clipped_linears": "v.blk.0.attn_q.input_max" in m.tensors,
        "standardize": "v.std_bias" in m.tensors,
    }
    return _configs(m, {"model_type": "gemma4"}, vision, {})


def _pixtral(m: Metadata, keys: Keys, text: Config) -> Configs:
    model = {
        "model_type": "mistral3",
        "spatial_merge_size": m.size("spatial_merge_size"),
        "multimodal_projector_bias": "mm.1.bias" in m.tensors,
    }
    vision = {"hidden_act": "silu" if keys.get("clip.use_silu") else "gelu"}
    longest = m.size("preproc_image_size", m.size("image_size"))
    return _configs(m, model, vision, {"size": {"longest_edge": longest}})


def _qwen25(m: Metadata, keys: Keys, text: Config) -> Configs:
    """The file has no pixel limits, so these, like Qwen3's, are the publisher's."""
    period = m.size("n_wa_pattern")
    full = list(range(period - 1, m.size("block_count", most=1024), period))
    vision = {"fullatt_block_indexes": full, **m.named(window_size="window_size")}
    limits = {"shortest_edge": 3136, "longest_edge": 12845056}
    return _configs(m, {"model_type": "qwen2_5_vl"}, vision, {"size": limits})


def _qwen3(m: Metadata, keys: Keys, text: Config) -> Configs:
    layers = range(m.size("block_count", most=1024))
    vision = {
        "deepstack_visual_indexes": [
            i for i in layers if f"v.deepstack.{i}.fc1.weight" in m.tensors
        ],
        "num_position_embeddings": m.rows("v.position_embd.weight"),
        **m.named(spatial_merge_size="spatial_merge_size"),
    }
    kind = "qwen3_5" if str(text.get("model_type")).startswith("qwen3_5") else "qwen3_vl"
    limits = {"shortest_edge": 2**16, "longest_edge": 2**24}
    return _configs(m, {"model_type": kind}, vision, {"size": limits})


PROJECTORS: Mapping[str, Callable[[Metadata, Keys, Config], Configs]] = {
    "gemma3": _gemma3,
    "gemma4v": _gemma4,
    "idefics3": _idefics3,
    "pixtral": _pixtral,
    "qwen2.5vl_merger": _qwen25,
    "qwen3vl_merger": _qwen3,
}
