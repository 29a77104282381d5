"""EAGLE-3: a Llama layer over a mix of three of the target's layers, with a head of its own."""

from warmline.models.family import Config
from warmline.models.layers.decoder import Decoder
from warmline.program.ops import Value
from warmline.program.program import Program
from warmline.program.tracer import Tracer
from warmline.spec_decode.heads.eagle import layer_config
from warmline.spec_decode.heads.head import STATE, Head, HeadSource

LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


def is_in(source: HeadSource) -> bool:
    return "layers.0.hidden_norm.weight" in source.tensors


def trace(source: HeadSource) -> Head:
    config, hidden = source.config, source.shape("fc.weight", 0)
    reads = layers_read(config, source.target)
    source.check_hidden_size(source.shape("fc.weight", 1) // len(reads))
    offsets = source.integers("d2t")
    ids = offsets and [index + offset for index, offset in enumerate(offsets)]
    norm_first = config.flag("norm_before_residual", "speculators_model_type" in config.fields)

    def draft_step(is_first: bool) -> Program:
        t = Tracer()
        decoder = Decoder(layer_config(source), t, lag=1)
        if is_first:
            parts = [t.recall(store, value.width, lag=1) for store, value in reads.items()]
            if config.flag("fc_norm", False):
                parts = [decoder.norm(part, f"fc_norm.{i}") for i, part in enumerate(parts)]
            x = t.concat(*parts)
            x = decoder.norm(x, "input_norm") if config.flag("norm_before_fc", False) else x
            x = source.linear(t, x, "fc", hidden)
        else:
            x = t.recall(STATE, hidden, lag=1)
        token = decoder.norm(source.embed(t, "embed_tokens"), "layers.0.input_layernorm")
        normed = decoder.norm(x, "layers.0.hidden_norm")
        x = decoder.layer(normed if norm_first else x, t.concat(token, normed), "layers.0", 0)
        for index in range(1, source.count(r"layers\.(\d+)\.")):
            layer = f"layers.{index}"
            x = decoder.layer(x, decoder.norm(x, f"{layer}.input_layernorm"), layer, index)
        normed = decoder.norm(x, "norm")
        t.keep(normed if config.flag("norm_output", False) else x, STATE)
        return source.logits(t, normed, "lm_head", ids or None)

    return Head([draft_step(True), draft_step(False)], True, reads)


def layers_read(config: Config, target: Program) -> dict[str, Value]:
    """The target's hidden states that the head reads, by the name of their store."""
    count, nested = len(target.layer_inputs) - 1, config.get("eagle_config")
    nested_ids = nested.get(LAYER_IDS) if isinstance(nested, dict) else None
    ids = config.get(LAYER_IDS) or nested_ids or [2, count // 2, count - 3]
    if not isinstance(ids, list) or not all(type(id) is int and 0 <= id <= count for id in ids):
        raise config.refuse(LAYER_IDS, f"it must list some of the model's {count} layers")
    if not config.get(LAYER_IDS) and nested_ids and ids[0] == 1 and max(ids) < count:
        ids = [id + 1 for id in ids]  # SGLang numbers layers' outputs, not their inputs
    return {
        f"input {place}, of layer {id}": target.layer_inputs[id] for place, id in enumerate(ids)
    }
