"""Multi-token prediction: one more decoder layer, stored in the model's own checkpoint.

Its tensors go by Qwen's names, `mtp.*`. DeepSeek and GLM store it as the layer after their last.
"""

import re
from collections.abc import Mapping
from typing import TypeVar

from warmline.models import read_family
from warmline.models.deepseek_v2 import Deepseek
from warmline.models.family import Config
from warmline.models.glm4_moe import Glm4Moe
from warmline.models.layers.decoder import FULL, Decoder
from warmline.models.qwen3_5 import Qwen35
from warmline.models.qwen3_5_moe import Qwen35Moe
from warmline.models.qwen3_next import Qwen3Next
from warmline.program.program import Program
from warmline.program.tracer import Tracer
from warmline.spec_decode.heads.head import HIDDEN, STATE, Head, HeadSource

T = TypeVar("T")

_DECODERS: Mapping[str, type[Decoder]] = {
    "deepseek_v3": Deepseek,
    "glm4_moe": Glm4Moe,
    "glm4_moe_lite": Deepseek,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen3_5_text": Qwen35,
    "qwen3_next": Qwen3Next,
}
# Whatever the model's first layers are, this one has full attention, and experts if any has.
_ONE_LAYER = {
    "decoder_sparse_step": 1,
    "first_k_dense_replace": 0,
    "layer_types": [FULL],
    "mlp_layer_types": None,
    "mlp_only_layers": [],
}
_DEEPSEEK_NAMES = {
    "eh_proj.weight": "mtp.fc.weight",
    "enorm.weight": "mtp.pre_fc_norm_embedding.weight",
    "hnorm.weight": "mtp.pre_fc_norm_hidden.weight",
    "shared_head.norm.weight": "mtp.norm.weight",
}
_COPIES = ("embed_tokens.", "shared_head.head.")  # of the model's own, which are used instead


def with_qwen_names(tensors: Mapping[str, T]) -> dict[str, T]:
    """Renames the first of DeepSeek's MTP layers, which drafts every token, and drops the rest."""
    found = (re.fullmatch(r"(layers\.\d+\.)eh_proj\.weight", name) for name in tensors)
    layers = sorted((match[1] for match in found if match), key=lambda name: (len(name), name))
    renamed = {name: t for name, t in tensors.items() if not name.startswith(tuple(layers))}
    for name, tensor in tensors.items() if layers else ():
        if (part := name.removeprefix(layers[0])) != name and not part.startswith(_COPIES):
            renamed[_DEEPSEEK_NAMES.get(part, f"mtp.layers.0.{part}")] = tensor
    return renamed


def is_in(source: HeadSource) -> bool:
    return any(name.startswith("mtp.") for name in source.tensors)


def trace(source: HeadSource) -> Head:
    config = Config({**read_family(source.config)[1].fields, **_ONE_LAYER})
    if (kind := _DECODERS.get(config.get("model_type"))) is None:
        raise config.refuse("model_type", f"MTP is implemented for {', '.join(_DECODERS)}")
    hidden, layers = source.shape("mtp.fc.weight", 0), source.count(r"mtp\.layers\.(\d+)\.")
    source.check_hidden_size(hidden)
    if layers != 1:
        raise config.refuse("mtp_num_hidden_layers", "only a head of one layer is supported")

    def draft_step(store: str) -> Program:
        t = Tracer()
        decoder = kind(config, t, lag=1)
        token = decoder.norm(source.embed(t, "mtp.embed_tokens"), "mtp.pre_fc_norm_embedding")
        state = decoder.norm(t.recall(store, hidden, lag=1), "mtp.pre_fc_norm_hidden")
        x = t.linear(t.concat(token, state), "mtp.fc", hidden)
        x = decoder.layer(x, decoder.norm(x, "mtp.layers.0.input_layernorm"), "mtp.layers.0", 0)
        x = decoder.norm(x, "mtp.norm")
        t.keep(x, STATE)
        return source.logits(t, x, "mtp.lm_head")

    return Head([draft_step(HIDDEN), draft_step(STATE)], True, {HIDDEN: source.target.hidden})
