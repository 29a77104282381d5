"""Granite 4: Mamba-2 in most layers or in none, and a shared MLP with or without routed experts."""

from warmline.models.family import Family
from warmline.models.granitemoe import GraniteMoe
from warmline.models.layers.mamba2 import ATTENTION, MAMBA, MAX_TAPS, Mamba2, read_dt_limit
from warmline.program.ops import Value


class GraniteMoeHybrid(GraniteMoe):
    def token_mixer(self, x: Value, layer: str, index: int) -> Value:
        field = "layers_block_type" if self.config.get("layers_block_type") else "layer_types"
        if self.config.for_layer(field, index, MAMBA[0], MAMBA + ATTENTION) in ATTENTION:
            return super().token_mixer(x, layer, index)
        return self._mamba()(self, x, f"{layer}.mamba")

    def apply_rope(self, x: Value, index: int) -> Value:
        has_rope = self.config.choice("position_embedding_type", ("nope", "rope")) == "rope"
        return super().apply_rope(x, index) if has_rope else x

    def feed_forward(self, x: Value, layer: str, index: int) -> Value:
        t, name = self.t, f"{layer}.shared_mlp"
        width = self.config.size("shared_intermediate_size", 1024)
        gate, up = t.split(t.linear(x, f"{name}.input_linear", 2 * width), width, width)
        shared = t.linear(self.glu(gate, up), f"{name}.output_linear", self.hidden)
        if not self.config.size("num_local_experts", 8, least=0):
            return shared
        return t.add(super().feed_forward(x, layer, index), shared)

    def _mamba(self) -> Mamba2:
        config = self.config
        inner, heads = config.size("mamba_expand", 2) * self.hidden, config.size("mamba_n_heads")
        if inner % heads or config.get("mamba_d_head", "auto") not in ("auto", inner // heads):
            raise config.refuse("mamba_n_heads", f"times mamba_d_head, it must make {inner}")
        return Mamba2(
            heads,
            inner // heads,
            state_size=config.size("mamba_d_state", 256, most=4096),
            groups=config.divisor("mamba_n_groups", heads),
            taps=config.size("mamba_d_conv", 4, most=MAX_TAPS),
            has_conv_bias=config.flag("mamba_conv_bias", True),
            has_projection_bias=config.flag("mamba_proj_bias", False),
            activation=self.activation,
            dt_limit=read_dt_limit(config),
        )


DEFAULTS = {"mamba_n_heads": 128, "mamba_n_groups": 1}
FAMILY = Family(GraniteMoeHybrid.trace, DEFAULTS, keep_in_fp32=("router",))
