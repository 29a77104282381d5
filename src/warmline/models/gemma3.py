"""Gemma 3: sliding-window and full layers, each kind with its own RoPE, and sandwich norms."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from warmline.models.family import Family
from warmline.models.layers.decoder import FULL, SLIDING, Decoder
from warmline.models.layers.rope import Rope, read_rope
from warmline.program.ops import Value


class Gemma3(Decoder):
    norm_weight_offset = 1.0
    has_qk_norm = True
    activation_field = "hidden_activation"

    def embed(self) -> Value:
        return self.t.concat(super().embed(), factor=self.hidden**0.5)

    def logits(self, x: Value) -> Value:
        logits, field = super().logits(x), "final_logit_softcapping"
        return (
            self.t.soft_cap(logits, self.config.number(field)) if self.config.get(field) else logits
        )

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
        return self.window_if(
            index, (index + 1) % self.config.size("sliding_window_pattern", 6) > 0
        )

    def rope_kind(self, index: int) -> Hashable:
        return self.head_size(index), self.window(index)

    def rope(self, index: int) -> Rope:
        config, kind = self.config, SLIDING if self.window(index) else FULL
        settings = {
            **self.default_rope(kind),
            **config.section("rope_parameters").section(kind).fields,
        }
        fields = {
            "max_position_embeddings": config.get("max_position_embeddings"),
            "rope_parameters": settings,
        }
        # The context is bounded by the full layers, whose RoPE may be scaled.
        asked = config.max_model_len if kind == FULL or index == self.layers - 1 else None
        return read_rope(replace(config, fields=fields, max_model_len=asked), self.head_size(index))

    def default_rope(self, kind: str) -> dict[str, Any]:
        if kind == SLIDING:
            return {"rope_theta": self.config.number("rope_local_base_freq", 1e4)}
        return {
            "rope_theta": self.config.number("rope_theta", 1e6),
            **self.config.section("rope_scaling").fields,
        }


# A composite checkpoint's config leaves out whatever has its default.
DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
FAMILY = Family(Gemma3.trace, DEFAULTS, implements=("final_logit_softcapping",))
