"""Gemma 2: sandwich norms, a sliding window in every other layer, and soft-capped logits."""

from warmline.models.family import Family
from warmline.models.layers.decoder import Decoder
from warmline.program.ops import Value


class Gemma2(Decoder):
    norm_weight_offset = 1.0
    activation_field = "hidden_activation"

    def embed(self) -> Value:
        return self.t.scale(super().embed(), self.hidden**0.5)

    def logits(self, x: Value) -> Value:
        logits, cap = super().logits(x), self.soft_cap("final_logit_softcapping")
        return self.t.soft_cap(logits, cap) if cap else logits

    def layer(self, x: Value, normed: Value, name: str, index: int) -> Value:
        mixed = self.token_mixer(normed, name, index)
        x = self.t.add(x, self.norm(mixed, f"{name}.post_attention_layernorm"))
        fed = self.feed_forward(x, name, index)
        return self.t.add(x, self.norm(fed, f"{name}.post_feedforward_layernorm"))

    def feed_forward(self, x: Value, layer: str, index: int) -> Value:
        normed = self.norm(x, f"{layer}.pre_feedforward_layernorm")
        return self.mlp(normed, f"{layer}.mlp", self.mlp_width(index))

    def mlp_width(self, index: int) -> int:
        return self.config.size("intermediate_size")

    def attention_scale(self, index: int) -> float:
        return float(self.config.number("query_pre_attn_scalar", 256) ** -0.5)

    def window(self, index: int) -> int | None:
        return self.window_if(index, index % 2 == 0)


DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 8192,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
SOFT_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
FAMILY = Family(Gemma2.trace, DEFAULTS | SOFT_CAPS, implements=tuple(SOFT_CAPS))
