"""Qwen2 and Qwen2.5: biases on queries, keys and values, and perhaps a window on later layers."""

from warmline.models.family import Family
from warmline.models.layers.decoder import Decoder
from warmline.program.ops import Value


class Qwen(Decoder):
    def window(self, index: int) -> int | None:
        first = self.config.size("max_window_layers", 28, least=0)
        return self.window_if(index, self.uses_window and index >= first)


class Qwen2(Qwen):
    def o_proj(self, x: Value, name: str) -> Value:
        return self.t.linear(x, f"{name}.o_proj", self.hidden)


DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096}
FAMILY = Family(Qwen2.trace, DEFAULTS | {"attention_bias": True})
VL_FAMILY = Family(Qwen2.trace, {**FAMILY.defaults, "rope_theta": 1e6}, spare=r"visual\..*")
