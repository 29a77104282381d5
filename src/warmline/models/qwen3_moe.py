"""Qwen3 with a mixture of experts."""

from warmline.models.family import Family
from warmline.models.layers import moe
from warmline.models.qwen2 import DEFAULTS
from warmline.models.qwen3 import Qwen3
from warmline.program.ops import Routing, Value


class Qwen3Moe(Qwen3):
    def window(self, index: int) -> int | None:
        return self.window_if(index, self.uses_window)

    def feed_forward(self, x: Value, layer: str, index: int) -> Value:
        config, name = self.config, f"{layer}.mlp"
        if not moe.is_sparse_layer(config, index):
            return super().feed_forward(x, layer, index)
        routing = Routing(*config.experts(128, 8), normalize=config.flag("norm_topk_prob", False))
        route = moe.router(self, x, f"{name}.gate", routing)
        width = config.size("moe_intermediate_size")
        return moe.routed_experts(self, x, route, name, routing.experts, width)


FAMILY = Family(Qwen3Moe.trace, DEFAULTS | {"num_key_value_heads": 4}, keep_in_fp32=("mlp.gate",))
