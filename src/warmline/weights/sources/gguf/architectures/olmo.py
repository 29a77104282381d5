"""OLMo 2, and OLMo 3, which llama.cpp calls `olmo2` too."""

from warmline.models.layers.decoder import FULL, SLIDING
from warmline.weights.sources.gguf.architecture import DECODER, Architecture
from warmline.weights.sources.gguf.architectures.gemma import SANDWICH_NORMS, layer_types
from warmline.weights.sources.gguf.metadata import Fields, Metadata, decoder_fields


def _olmo(m: Metadata) -> Fields:
    fields = decoder_fields(m)
    if not (window := m.get("attention.sliding_window")):
        return fields | {"model_type": "olmo2"}
    rope = fields["rope_parameters"]
    if rope["rope_type"] == "yarn" and m.get("rope.scaling.attn_factor"):  # as Ollama records it
        rope["attention_factor"] = m.number("rope.scaling.attn_factor")
    local = {"rope_theta": m.number("rope.freq_base_swa", rope.get("rope_theta", 1e4))}
    return fields | {
        "model_type": "olmo3",
        "layer_types": layer_types(m, 4),
        "rope_parameters": {FULL: rope, SLIDING: local},
        "sliding_window": window,
    }


OLMO = Architecture(_olmo, {**DECODER, **SANDWICH_NORMS}, pre_tokenizer="dbrx")
