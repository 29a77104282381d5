"""LFM2 with a sigmoid-routed mixture of experts after its first layers."""

from warmline.models.family import Family
from warmline.models.layers import moe
from warmline.models.lfm2 import DEFAULTS, Lfm2
from warmline.program.ops import Routing, Value


class Lfm2Moe(Lfm2):
    def feed_forward(self, x: Value, layer: str, index: int) -> Value:
        config, name = self.config, f"{layer}.feed_forward"
        if index < config.size("num_dense_layers", 2, least=0):
            return super().feed_forward(x, layer, index)
        routing = Routing(
            *config.experts(32, 4),
            scoring="sigmoid",
            normalize=config.flag("norm_topk_prob", True),
            epsilon=1e-6,
            scale=config.number("routed_scaling_factor", 1),
        )
        bias = f"{name}.expert_bias" if config.flag("use_expert_bias", True) else None
        route = moe.router(self, x, f"{name}.gate", routing, correction_bias=bias)
        width = config.size("moe_intermediate_size")
        return moe.routed_experts(self, x, route, name, routing.experts, width, moe.NUMBERED)


FAMILY = Family(Lfm2Moe.trace, DEFAULTS, keep_in_fp32=("feed_forward.gate",))
