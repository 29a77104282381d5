"""Qwen1.5-MoE and Qwen2-MoE: Qwen2 with routed experts and a gated shared expert."""

from dataclasses import replace

from warmline.models.family import Config, Family
from warmline.models.layers import moe
from warmline.models.qwen2 import DEFAULTS, Qwen2
from warmline.program.ops import Routing, Value
from warmline.program.program import Program


class Qwen2Moe(Qwen2):
    def window(self, index: int) -> int | None:
        end = self.config.size("max_window_layers", 28, least=0)
        return self.window_if(index, self.uses_window and index % 2 == 0 and index < end)

    def feed_forward(self, x: Value, layer: str, index: int) -> Value:
        config = self.config
        if not moe.is_sparse_layer(config, index):
            return super().feed_forward(x, layer, index)
        routing = Routing(*config.experts(60, 4), normalize=config.flag("norm_topk_prob", False))
        return moe.moe_with_gated_shared_expert(self, x, f"{layer}.mlp", routing)


def trace(config: Config) -> Program:
    fields = {**config.fields, "attention_bias": config.flag("qkv_bias", True)}
    return Qwen2Moe.trace(replace(config, fields=fields))


FAMILY = Family(
    trace, DEFAULTS | {"num_key_value_heads": 16}, keep_in_fp32=("mlp.gate", "shared_expert_gate")
)
