"""Mixtral: Mistral with a mixture of experts."""

from warmline.models.family import Family
from warmline.models.mistral import Mistral
from warmline.program.ops import Value


class Mixtral(Mistral):
    def feed_forward(self, x: Value, layer: str, index: int) -> Value:
        config, name = self.config, f"{layer}.block_sparse_moe"
        count, top_k = config.experts(8, 2)
        route = self.t.route(self.t.linear(x, f"{name}.gate", count), top_k, sums_to_one=True)
        return self.experts(
            x, route, name, count, config.size("intermediate_size"), ("w1", "w3", "w2")
        )


DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}
FAMILY = Family(Mixtral.trace, DEFAULTS, keep_in_fp32=("block_sparse_moe.gate",))
