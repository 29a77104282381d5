"""Qwen3.5 with a mixture of experts, and a gated shared expert."""

from warmline.models.family import Family
from warmline.models.qwen3_5 import DEFAULTS, GATES, MTP, Qwen35
from warmline.program.ops import Value


class Qwen35Moe(Qwen35):
    def feed_forward(self, x: Value, layer: str, index: int) -> Value:
        t, config, name = self.t, self.config, f"{layer}.mlp"
        count, top_k = config.experts(256, 8)
        logits, share = (
            t.linear(x, f"{name}.gate", count),
            t.linear(x, f"{name}.shared_expert_gate", 1),
        )
        route, share = t.route(logits, top_k, sums_to_one=True), t.activate(share, "sigmoid")
        routed = self.experts(x, route, name, count, config.size("moe_intermediate_size"))
        shared = self.mlp(
            x, f"{name}.shared_expert", config.size("shared_expert_intermediate_size")
        )
        return t.add(routed, t.multiply(shared, share))


FAMILY = Family(
    Qwen35Moe.trace,
    DEFAULTS | {"num_key_value_heads": 2},
    keep_in_fp32=(*GATES, "mlp.gate", "shared_expert_gate"),
    spare=MTP,
)
