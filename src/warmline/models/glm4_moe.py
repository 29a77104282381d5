"""GLM-4.5, 4.5-Air, 4.6 and 4.7: GQA with partial RoPE, and DeepSeek-V3's mixture of experts."""

from warmline.models.family import Family
from warmline.models.layers.deepseek_moe import DeepseekMoeDecoder
from warmline.program.ops import Value


class Glm4Moe(DeepseekMoeDecoder):
    has_partial_rope = True

    def attend(self, q: Value, k: Value, v: Value, name: str, index: int) -> Value:
        if self.config.flag("use_qk_norm", False):
            size = self.head_size(index)
            q, k = self.norm(q, f"{name}.q_norm", size), self.norm(k, f"{name}.k_norm", size)
        return super().attend(q, k, v, name, index)

    def o_proj(self, x: Value, name: str) -> Value:
        return self.t.linear(x, f"{name}.o_proj", self.hidden)  # never with a bias


DEFAULTS = {
    "first_k_dense_replace": 1,
    "max_position_embeddings": 131072,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_experts_per_tok": 8,
    "num_key_value_heads": 8,
    "partial_rotary_factor": 0.5,
    "rms_norm_eps": 1e-5,
}
FAMILY = Family(Glm4Moe.trace, DEFAULTS, keep_in_fp32=("mlp.gate",))
