"""gpt-oss, as llama.cpp's converter and Ollama's write it."""

from dataclasses import replace

from warmline.errors import LoadError
from warmline.weights.sources.gguf.architecture import DECODER, EXPERTS, Architecture
from warmline.weights.sources.gguf.architectures.gemma import layer_types
from warmline.weights.sources.gguf.metadata import Fields, Metadata, decoder_fields, expert_fields


def _gpt_oss(m: Metadata) -> Fields:
    fields = decoder_fields(m) | expert_fields(m)
    rope = fields["rope_parameters"]
    m.accept("rope.freq_base_swa", rope.get("rope_theta"))
    if "factor" in rope and not m.get("rope.scaling.type"):  # as in Ollama's files
        rope["rope_type"] = "yarn"
    # The first files don't record it, but gpt-oss was trained with YaRN's ramp unrounded.
    rope.setdefault("truncate", False)
    return fields | {
        "model_type": "gpt_oss",
        "intermediate_size": fields.pop("moe_intermediate_size"),
        "layer_types": layer_types(m, 2),
        "sliding_window": m.get("attention.sliding_window"),
    }


def _ollama(m: Metadata) -> Fields:
    if m.has_tensor("ffn_gate_up_exps.weight"):
        raise LoadError(
            "this gpt-oss file interleaves its experts' gate and up rows, as Ollama's first did; "
            "pull it again, or use ggml-org/gpt-oss-20b-GGUF"
        )
    return _gpt_oss(m)


GPT_OSS = Architecture(
    _gpt_oss,
    {
        **DECODER,
        **EXPERTS,
        "mlp.router": "ffn_gate_inp",
        # The second name of each is Ollama's.
        "post_attention_layernorm": "post_attention_norm|ffn_norm",
        "self_attn.o_proj": "attn_output|attn_out",
        "self_attn.sinks": "attn_sinks.weight|attn_sinks",
    },
    pre_tokenizer="gpt-4o",
)
OLLAMA_GPT_OSS = replace(GPT_OSS, config=_ollama)
