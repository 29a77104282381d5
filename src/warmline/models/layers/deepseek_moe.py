"""DeepSeekMoE: a few dense layers, then many small routed experts beside shared ones."""

from warmline.models.family import Config
from warmline.models.layers import moe
from warmline.models.layers.decoder import Decoder
from warmline.program.ops import Routing, Value

# Only noaux_tc, DeepSeek-V3's balancing without an auxiliary loss, has a correction bias.
TOPK_METHODS = ("noaux_tc", "group_limited_greedy", "greedy")


class DeepseekMoeDecoder(Decoder):
    def feed_forward(self, x: Value, layer: str, index: int) -> Value:
        config, name = self.config, f"{layer}.mlp"
        if not self._is_sparse(index):
            return super().feed_forward(x, layer, index)
        route, width = (
            deepseek_router(self, x, f"{name}.gate"),
            config.size("moe_intermediate_size"),
        )
        y = moe.routed_experts(self, x, route, name, config.size("n_routed_experts"), width)
        if shared := config.size("n_shared_experts", 0, least=0):
            y = self.t.add(y, self.mlp(x, f"{name}.shared_experts", shared * width))
        return y

    def _is_sparse(self, index: int) -> bool:
        config = self.config
        is_sparse = index >= config.size("first_k_dense_replace", 0, least=0)
        is_sparse &= index % config.size("moe_layer_freq", 1) == 0
        default = "sparse" if is_sparse and config.get("n_routed_experts") else "dense"
        return config.for_layer("mlp_layer_types", index, default, ("dense", "sparse")) == "sparse"


def deepseek_router(decoder: Decoder, x: Value, name: str) -> Value:
    method = decoder.config.choice("topk_method", TOPK_METHODS)
    bias = f"{name}.e_score_correction_bias" if method == "noaux_tc" else None
    return moe.router(decoder, x, name, _routing(decoder.config, method), correction_bias=bias)


def _routing(config: Config, method: str) -> Routing:
    experts = config.size("n_routed_experts", most=4096)
    top_k = config.size("num_experts_per_tok", most=experts)
    group_top_k = 2 if method == "noaux_tc" else 1
    groups = (1, 1) if method == "greedy" else moe.read_groups(config, experts, top_k, group_top_k)
    is_sigmoid = config.choice("scoring_func", ("sigmoid", "softmax")) == "sigmoid"
    return Routing(
        experts,
        top_k,
        scoring="sigmoid" if is_sigmoid else "softmax",
        normalize=config.flag("norm_topk_prob", False),
        epsilon=1e-20,
        scale=config.number("routed_scaling_factor", 1),
        groups=groups[0],
        top_groups=groups[1],
        group_top_k=group_top_k,
    )
