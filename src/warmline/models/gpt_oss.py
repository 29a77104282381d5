"""gpt-oss: attention sinks, a short window in every other layer, experts with clamped SwiGLU."""

from warmline.models.family import Family
from warmline.models.layers import moe
from warmline.models.layers.decoder import Decoder
from warmline.program.ops import Routing, Value


class GptOss(Decoder):
    has_attention_sinks = True

    def window(self, index: int) -> int | None:
        return self.window_if(index, index % 2 == 0)

    def feed_forward(self, x: Value, layer: str, index: int) -> Value:
        config, name = self.config, f"{layer}.mlp"
        routing, width = Routing(*config.experts(128, 4)), config.size("intermediate_size")
        route = moe.router(self, x, f"{name}.router", routing, bias=True)
        return moe.routed_experts(self, x, route, name, routing.experts, width, bias=True)

    def glu(self, gate: Value, up: Value) -> Value:
        alpha = self.config.number("swiglu_alpha", 1.702)
        return self.t.clamped_swiglu(gate, up, alpha, self.config.number("swiglu_limit", 7))


DEFAULTS = {
    "attention_bias": True,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
    "rope_theta": 150_000,
    "sliding_window": 128,
}
FAMILY = Family(GptOss.trace, DEFAULTS, keep_in_fp32=("router",))
