"""Mixtral: Mistral with a mixture of experts."""

from warmline.models.family import Family
from warmline.models.layers import moe
from warmline.models.mistral import Mistral
from warmline.program.ops import Routing, Value


class Mixtral(Mistral):
    def feed_forward(self, x: Value, layer: str, index: int) -> Value:
        config, name = self.config, f"{layer}.block_sparse_moe"
        routing, width = Routing(*config.experts(8, 2)), config.size("intermediate_size")
        route = moe.router(self, x, f"{name}.gate", routing)
        return moe.routed_experts(self, x, route, name, routing.experts, width, moe.NUMBERED)


DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}
FAMILY = Family(Mixtral.trace, DEFAULTS, keep_in_fp32=("block_sparse_moe.gate",))
