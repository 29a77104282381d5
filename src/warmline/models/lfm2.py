"""LFM2 and LFM2.5: gated short convolutions in most layers, and GQA with QK-norm in the rest."""

import math

from warmline.models.family import Family
from warmline.models.layers.decoder import FULL, Decoder
from warmline.models.layers.mamba2 import MAX_TAPS
from warmline.program.ops import Value

CONV = "conv"
CONV_CHANNELS = 256  # at most, that a thread convolves at a time


class Lfm2(Decoder):
    epsilon_field = "norm_eps"

    @property
    def ties_embeddings(self) -> bool:
        return self.config.flag("tie_embedding", super().ties_embeddings)

    def input_norm(self, x: Value, layer: str) -> Value:
        return self.norm(x, f"{layer}.operator_norm")

    def final_norm(self, x: Value) -> Value:
        return self.norm(x, "model.embedding_norm")

    def layer(self, x: Value, normed: Value, name: str, index: int) -> Value:
        x = self.residual(x, self.token_mixer(normed, name, index))
        return self.residual(x, self.feed_forward(self.norm(x, f"{name}.ffn_norm"), name, index))

    def token_mixer(self, x: Value, layer: str, index: int) -> Value:
        if not isinstance(attending := self.config.get("full_attn_idxs", [index]), list):
            raise self.config.refuse("full_attn_idxs", "it must be a list of layers")
        if self.layer_type(index, FULL if index in attending else CONV, (FULL, CONV)) == CONV:
            return self._short_conv(x, f"{layer}.conv")
        name, size = f"{layer}.self_attn", self.head_size(index)
        q, k, v = self.qkv_proj(x, name, index)
        q, k = self.norm(q, f"{name}.q_layernorm", size), self.norm(k, f"{name}.k_layernorm", size)
        return self.t.linear(self.attend(q, k, v, name, index), f"{name}.out_proj", self.hidden)

    def _short_conv(self, x: Value, name: str) -> Value:
        t, width, has_bias = self.t, self.hidden, self.config.flag("conv_bias", False)
        b, c, x = t.split(t.linear(x, f"{name}.in_proj", 3 * width, bias=has_bias), *[width] * 3)
        taps = self.config.size("conv_L_cache", 3, most=MAX_TAPS)
        weights = t.vector(f"{name}.conv.weight", width, 1, taps)
        bias = t.vector(f"{name}.conv.bias", width) if has_bias else None
        y = t.causal_conv1d(t.multiply(b, x), weights, math.gcd(width, CONV_CHANNELS), bias)
        return t.linear(t.multiply(y, c), f"{name}.out_proj", width, bias=has_bias)

    def feed_forward(self, x: Value, layer: str, index: int) -> Value:
        config = self.config
        width = config.size("block_ff_dim" if config.get("block_ff_dim") else "intermediate_size")
        if config.flag("block_auto_adjust_ff_dim", False):
            width = 2 * width // 3
            if config.get("block_ffn_dim_multiplier"):
                width = int(config.number("block_ffn_dim_multiplier") * width)
                width += -width % config.size("block_multiple_of", 256)
        t, name = self.t, f"{layer}.feed_forward"
        gate, up = t.linear(x, f"{name}.w1", width), t.linear(x, f"{name}.w3", width)
        return t.linear(self.glu(gate, up), f"{name}.w2", self.hidden)


DEFAULTS = {
    "max_position_embeddings": 128000,
    "norm_eps": 1e-5,
    "num_key_value_heads": 8,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
FAMILY = Family(
    Lfm2.trace, DEFAULTS | {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1}
)
