"""Mistral, Ministral 8B and Mistral Small: Llama with a sliding window in any of its layers."""

from warmline.models.family import Family
from warmline.models.layers.decoder import Decoder


class Mistral(Decoder):
    def window(self, index: int) -> int | None:
        return self.window_if(index, bool(self.config.get("sliding_window")))


FAMILY = Family(
    Mistral.trace,
    {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
)
