"""SmolLM3: Llama, with no RoPE (NoPE) in some layers."""

from warmline.models.family import Family
from warmline.models.layers.decoder import Decoder
from warmline.program.ops import Value


class SmolLM3(Decoder):
    def apply_rope(self, x: Value, index: int) -> Value:
        return super().apply_rope(x, index) if self._uses_rope(index) else x

    def window(self, index: int) -> int | None:
        return self.window_if(index, self.uses_window and not self._uses_rope(index))

    def _uses_rope(self, index: int) -> bool:
        """In spite of its name, the list has 1 for a layer that does."""
        default = (index + 1) % self.config.size("no_rope_layer_interval", 4) > 0
        return self.config.for_layer("no_rope_layers", index, default, (False, True))


DEFAULTS = {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}
FAMILY = Family(SmolLM3.trace, DEFAULTS)
