"""Ministral 3 and Devstral 2: Mistral with YaRN, and queries that grow with their position."""

from collections.abc import Sequence
from functools import cached_property

from warmline.models.family import Family
from warmline.models.layers.rope import Rope, read_rope, rope_fields
from warmline.models.mistral import Mistral
from warmline.program.ops import Value


class Ministral3(Mistral):
    def qkv_proj(self, x: Value, name: str, index: int) -> Sequence[Value]:
        q, k, v = super().qkv_proj(x, name, index)
        # RoPE is linear, so the queries may be scaled before it.
        return self.t.multiply(q, self._temperature) if self._temperature else q, k, v

    def rope(self, index: int) -> Rope:
        return read_rope(self.config, self.head_size(index), scales_queries=True)

    @cached_property
    def _temperature(self) -> Value | None:
        rope = rope_fields(self.config)
        if not rope.get("llama_4_scaling_beta"):
            return None
        return self.t.attention_temperature(
            rope.number("llama_4_scaling_beta"), rope.size("original_max_position_embeddings")
        )


DEFAULTS = {
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}
FAMILY = Family(Ministral3.trace, DEFAULTS)
