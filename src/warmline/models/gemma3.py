"""Gemma 3: Gemma 2 with QK-norm, and five local layers to each global one.

EmbeddingGemma is Gemma 3 with bidirectional attention.
"""

from dataclasses import replace
from typing import Any

from warmline.models import gemma2
from warmline.models.family import Config, Family
from warmline.models.layers.decoder import SLIDING
from warmline.models.layers.local_global import LocalGlobalDecoder
from warmline.program.program import Program


class Gemma3(LocalGlobalDecoder, gemma2.Gemma2):
    has_qk_norm = True
    global_layer_period = 6

    def default_rope(self, kind: str) -> dict[str, Any]:
        if kind == SLIDING:
            return {"rope_theta": self.config.number("rope_local_base_freq", 1e4)}
        return {
            "rope_theta": self.config.number("rope_theta", 1e6),
            **self.config.section("rope_scaling").fields,
        }


def trace(config: Config) -> Program:
    if not config.flag("use_bidirectional_attention", False):
        return Gemma3.trace(config)
    one_side = {"sliding_window": config.size("sliding_window") // 2 + 1}  # with its own position
    causal = Gemma3.trace(replace(config, fields={**config.fields, **one_side}))
    return causal.without_head().without_cache(is_causal=False)


# A composite checkpoint's config leaves out whatever has its default.
DEFAULTS = gemma2.DEFAULTS | {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "max_position_embeddings": 131072,
}
FAMILY = Family(
    trace, DEFAULTS, implements=("final_logit_softcapping", "use_bidirectional_attention")
)
