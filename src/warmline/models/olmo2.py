"""OLMo 2: a norm after each branch instead of before it, and QK-norm across all heads."""

from collections.abc import Sequence

from warmline.models.family import Family
from warmline.models.layers.decoder import Decoder
from warmline.program.ops import Value


class Olmo2(Decoder):
    def input_norm(self, x: Value, layer: str) -> Value:
        return x

    def layer(self, x: Value, normed: Value, name: str, index: int) -> Value:
        mixed = self.token_mixer(x, name, index)
        x = self.t.add(x, self.norm(mixed, f"{name}.post_attention_layernorm"))
        fed = self.feed_forward(x, name, index)
        return self.t.add(x, self.norm(fed, f"{name}.post_feedforward_layernorm"))

    def qkv_proj(self, x: Value, name: str, index: int) -> Sequence[Value]:
        q, k, v = super().qkv_proj(x, name, index)
        return self.norm(q, f"{name}.q_norm"), self.norm(k, f"{name}.k_norm"), v


DEFAULTS = {"rms_norm_eps": 1e-5}
FAMILY = Family(Olmo2.trace, DEFAULTS)
