"""Qwen3 with a mixture of experts."""

from warmline.models.family import Family
from warmline.models.qwen2 import DEFAULTS
from warmline.models.qwen3 import Qwen3
from warmline.program.ops import Value


class Qwen3Moe(Qwen3):
    def window(self, index: int) -> int | None:
        return self.window_if(index, self.uses_window)

    def feed_forward(self, x: Value, layer: str, index: int) -> Value:
        config, name = self.config, f"{layer}.mlp"
        dense = config.get("mlp_only_layers", [])
        if not isinstance(dense, list):
            raise config.refuse("mlp_only_layers", "it must be a list of layers")
        if index in dense or (index + 1) % config.size("decoder_sparse_step", 1):
            return super().feed_forward(x, layer, index)
        count, top_k = config.experts(128, 8)
        logits = self.t.linear(x, f"{name}.gate", count)
        route = self.t.route(logits, top_k, config.flag("norm_topk_prob", False))
        return self.experts(x, route, name, count, config.size("moe_intermediate_size"))


FAMILY = Family(Qwen3Moe.trace, DEFAULTS | {"num_key_value_heads": 4}, keep_in_fp32=("mlp.gate",))
