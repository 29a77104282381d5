"""Phi-3, Phi-3.5 and Phi-4: Mistral with its projections fused."""

from collections.abc import Sequence
from dataclasses import replace

from warmline.models.family import Family
from warmline.models.layers.rope import Rope, read_rope
from warmline.models.mistral import Mistral
from warmline.program.ops import Value


class Phi3(Mistral):
    def qkv_proj(self, x: Value, name: str, index: int) -> Sequence[Value]:
        heads = (self.heads, self.kv_heads(index), self.kv_heads(index))
        widths = [count * self.head_size(index) for count in heads]
        return self.t.split(self.t.linear(x, f"{name}.qkv_proj", sum(widths)), *widths)

    def mlp(self, x: Value, name: str, width: int) -> Value:
        t = self.t
        gate, up = t.split(t.linear(x, f"{name}.gate_up_proj", 2 * width), width, width)
        return t.linear(
            t.activate(gate, self.activation, times=up), f"{name}.down_proj", self.hidden
        )

    def rope(self, index: int) -> Rope:
        config, scaling = self.config, self.config.get("rope_scaling")
        if isinstance(scaling, dict) and scaling.get("type") in ("su", "yarn"):  # its earlier names
            fields = {**config.fields, "rope_scaling": scaling | {"rope_type": "longrope"}}
            config = replace(config, fields=fields)
        return read_rope(config, self.head_size(index), may_be_partial=True)


DEFAULTS = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}
FAMILY = Family(Phi3.trace, DEFAULTS)
