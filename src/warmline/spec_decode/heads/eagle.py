"""EAGLE: Llama layers that predict the target's next hidden state, for the target's own head."""

from collections.abc import Mapping

from warmline.models.family import Config
from warmline.models.layers.decoder import Decoder
from warmline.program.program import Program
from warmline.program.tracer import Tracer
from warmline.spec_decode.heads.head import HIDDEN, STATE, Head, HeadSource


def is_in(source: HeadSource) -> bool:
    return "fc.weight" in source.tensors


def trace(source: HeadSource) -> Head:
    hidden = source.shape("fc.weight", 0)
    source.check_hidden_size(hidden)

    def draft_step(store: str) -> Program:
        t = Tracer()
        decoder = Decoder(layer_config(source), t, lag=1)
        both = t.concat(source.embed(t, "embed_tokens"), t.recall(store, hidden, lag=1))
        x = source.linear(t, both, "fc", hidden)
        for index in range(source.count(r"layers\.(\d+)\.")):
            layer = f"layers.{index}"
            normed = decoder.norm(x, f"{layer}.input_layernorm") if index else x
            x = decoder.layer(x, normed, layer, index)
        t.keep(x, STATE)
        return source.logits(t, x, "lm_head")

    return Head([draft_step(HIDDEN), draft_step(STATE)], True, {HIDDEN: source.target.hidden})


def layer_config(source: HeadSource) -> Config:
    """The config of the head's decoder layers, which the `speculators` format nests."""
    nested = source.config.get("transformer_layer_config", source.config.fields)
    if not isinstance(nested, Mapping):
        raise source.config.refuse("transformer_layer_config", "it must be an object")
    return Config(nested)
