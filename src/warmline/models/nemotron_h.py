"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention, an MLP and a mixture."""

from dataclasses import replace
from functools import cached_property

from warmline.models.family import MAX_LAYERS, Config, Family
from warmline.models.layers import moe
from warmline.models.layers.decoder import Decoder
from warmline.models.layers.deepseek_moe import deepseek_router
from warmline.models.layers.mamba2 import ATTENTION, MAMBA, MAX_TAPS, Mamba2, read_dt_limit
from warmline.program.ops import Value
from warmline.program.program import Program

# The letters of hybrid_override_pattern, by their names in layers_block_type.
_LETTERS = dict.fromkeys(MAMBA, "M") | dict.fromkeys(ATTENTION, "*") | {"mlp": "-", "moe": "E"}
_OLDER_NAMES = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
    "layer_types": "layers_block_type",
}


class NemotronH(Decoder):
    embedding_name = "model.embeddings"
    activation_field, epsilon_field = "mlp_hidden_act", "layer_norm_epsilon"

    @cached_property
    def pattern(self) -> str:
        field = "layers_block_type"
        if isinstance(listed := self.config.get(field), list):
            pattern = "".join(_LETTERS.get(str(kind), "?") for kind in listed)
        else:
            field = "hybrid_override_pattern"
            pattern = str(self.config.get(field))
        if not 0 < len(pattern) <= MAX_LAYERS or pattern.strip("M*-E"):
            raise self.config.refuse(field, f"it must name one of {_LETTERS} for each layer")
        return pattern

    @property
    def layers(self) -> int:
        return len(self.pattern)

    def input_norm(self, x: Value, layer: str) -> Value:
        return self.norm(x, f"{layer}.norm")

    def final_norm(self, x: Value) -> Value:
        return self.norm(x, "model.norm_f")

    def layer(self, x: Value, normed: Value, name: str, index: int) -> Value:
        name = f"{name}.mixer"
        match self.pattern[index]:
            case "M":
                y = self._mamba()(self, normed, name)
            case "*":
                q, k, v = self.qkv_proj(normed, name, index)
                y = self.o_proj(self.attend(q, k, v, name, index), name)
            case "-":
                y = self.mlp(normed, name, self.config.size("intermediate_size"))
            case _:
                y = self._mixture(normed, name)
        return self.residual(x, y)

    def apply_rope(self, x: Value, index: int) -> Value:
        return x  # the Mamba layers carry position

    def mlp(self, x: Value, name: str, width: int) -> Value:
        t, bias = self.t, self.config.flag("mlp_bias", False)
        active = t.activate(t.linear(x, f"{name}.up_proj", width, bias=bias), self.activation)
        return t.linear(active, f"{name}.down_proj", self.hidden, bias=bias)

    def _mixture(self, x: Value, name: str) -> Value:
        """With `moe_latent_size` (LatentMoE), the routed experts work at that narrower width."""
        t, config, bias = self.t, self.config, self.config.flag("mlp_bias", False)
        route, y = deepseek_router(self, x, f"{name}.gate"), x
        if latent := config.size("moe_latent_size", 0, least=0):
            y = t.linear(y, f"{name}.fc1_latent_proj", latent, bias=bias)
        count, width = config.size("n_routed_experts"), config.size("moe_intermediate_size")
        y = moe.routed_experts(self, y, route, name, count, width, moe.UNGATED)
        if latent:
            y = t.linear(y, f"{name}.fc2_latent_proj", self.hidden, bias=bias)
        width = config.size("moe_shared_expert_intermediate_size")
        shared = config.size("n_shared_experts", 1) * width
        return t.add(y, self.mlp(x, f"{name}.shared_experts", shared))

    def _mamba(self) -> Mamba2:
        config, heads = self.config, self.config.size("mamba_num_heads", 128)
        return Mamba2(
            heads,
            head_size=config.size("mamba_head_dim", 64, most=4096),
            state_size=config.size("ssm_state_size", 128, most=4096),
            groups=config.divisor("n_groups", heads),
            taps=config.size("conv_kernel", 4, most=MAX_TAPS),
            has_conv_bias=config.flag("use_conv_bias", True),
            has_projection_bias=config.flag("use_bias", False),
            activation=config.activation("mamba_hidden_act", "silu"),
            dt_limit=read_dt_limit(config),
        )


def trace(config: Config) -> Program:
    if config.get("sliding_window"):
        raise config.refuse("sliding_window", "it changes the arithmetic, and is not implemented")
    renamed = {new: config.fields[old] for old, new in _OLDER_NAMES.items() if old in config.fields}
    return NemotronH.trace(replace(config, fields={**config.fields, **renamed}))


DEFAULTS = {
    "head_dim": 128,
    "layer_norm_epsilon": 1e-5,
    "max_position_embeddings": 4096,
    "mlp_hidden_act": "relu2",
    "n_groups": 8,
    "n_routed_experts": 8,
    "norm_topk_prob": True,
    "num_experts_per_tok": 2,
    "num_key_value_heads": 8,
}
FAMILY = Family(trace, DEFAULTS, keep_in_fp32=("mixer.gate",), spare=r"mtp\..*")
