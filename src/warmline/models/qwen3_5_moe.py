"""Qwen3.5 with a mixture of experts, and a gated shared expert."""

from warmline.models.family import Family
from warmline.models.layers import moe
from warmline.models.qwen3_5 import DEFAULTS, GATES, MTP, Qwen35
from warmline.program.ops import Routing, Value


class Qwen35Moe(Qwen35):
    def feed_forward(self, x: Value, layer: str, index: int) -> Value:
        routing = Routing(*self.config.experts(256, 8))
        return moe.moe_with_gated_shared_expert(self, x, f"{layer}.mlp", routing)


FAMILY = Family(
    Qwen35Moe.trace,
    DEFAULTS | {"num_key_value_heads": 2},
    keep_in_fp32=(*GATES, "mlp.gate", "shared_expert_gate"),
    spare=MTP,
)
