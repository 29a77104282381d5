"""Mistral Small 3.1 and later, and Ministral 3."""

from warmline.weights.sources.gguf.architecture import DECODER, PERMUTED_QK, Architecture
from warmline.weights.sources.gguf.metadata import Fields, Metadata, decoder_fields


def _mistral3(m: Metadata) -> Fields:
    fields = decoder_fields(m)
    fields["sliding_window"] = m.get("attention.sliding_window") or None
    rope = fields["rope_parameters"]
    # The second key of each is Ollama's.
    beta = m.get("attention.temperature_scale") or m.get("rope.scaling_beta")
    all_dim = m.get("rope.scaling.yarn_log_multiplier") or m.get("rope.scaling.mscale_all_dim")
    if all_dim:
        rope |= {"mscale": m.number("rope.scaling.mscale", 1), "mscale_all_dim": all_dim}
    if not beta:
        return fields | {"model_type": "mistral"}
    rope["llama_4_scaling_beta"] = beta
    return fields | {"model_type": "ministral3"}


MISTRAL3 = Architecture(_mistral3, {**DECODER, **PERMUTED_QK}, pre_tokenizer="tekken")
