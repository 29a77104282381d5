"""GLM-4-0414 and GLM-Z1: interleaved partial RoPE, a fused MLP, and a norm after each branch."""

from warmline.models.family import Family
from warmline.models.layers.decoder import Decoder
from warmline.program.ops import Value


class Glm4(Decoder):
    has_partial_rope = True

    @property
    def has_interleaved_rope(self) -> bool:
        return True

    def token_mixer(self, x: Value, layer: str, index: int) -> Value:
        return self.norm(super().token_mixer(x, layer, index), f"{layer}.post_self_attn_layernorm")

    def o_proj(self, x: Value, name: str) -> Value:
        return self.t.linear(x, f"{name}.o_proj", self.hidden)  # never with a bias

    def feed_forward(self, x: Value, layer: str, index: int) -> Value:
        t, width = self.t, self.config.size("intermediate_size")
        gate, up = t.split(t.linear(x, f"{layer}.mlp.gate_up_proj", 2 * width), width, width)
        y = t.linear(self.glu(gate, up), f"{layer}.mlp.down_proj", self.hidden)
        return self.norm(y, f"{layer}.post_mlp_layernorm")


DEFAULTS = {
    "attention_bias": True,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 2,
    "partial_rotary_factor": 0.5,
    "rms_norm_eps": 1.5625e-7,
}
FAMILY = Family(Glm4.trace, DEFAULTS)
