"""Gemma 3: Gemma 2 with QK-norm, and five local layers to each global one."""

from typing import Any

from warmline.models import gemma2
from warmline.models.family import Family
from warmline.models.layers.decoder import SLIDING
from warmline.models.layers.local_global import LocalGlobalDecoder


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


# A composite checkpoint's config leaves out whatever has its default.
DEFAULTS = gemma2.DEFAULTS | {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "max_position_embeddings": 131072,
}
FAMILY = Family(Gemma3.trace, DEFAULTS, implements=("final_logit_softcapping",))
