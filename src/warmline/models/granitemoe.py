"""Granite 3 with a mixture of experts."""

from warmline.models.family import Family
from warmline.models.granite import Granite
from warmline.models.layers import moe
from warmline.program.ops import Routing, Value


class GraniteMoe(Granite):
    def feed_forward(self, x: Value, layer: str, index: int) -> Value:
        config, name = self.config, f"{layer}.block_sparse_moe"
        routing, width = Routing(*config.experts(8, 2)), config.size("intermediate_size")
        route = moe.router(self, x, f"{name}.router.layer", routing)
        return moe.routed_experts(self, x, route, name, routing.experts, width)


FAMILY = Family(GraniteMoe.trace, keep_in_fp32=("router",))
