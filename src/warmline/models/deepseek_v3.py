"""DeepSeek-V3 and R1: V2 with sigmoid routing, a correction bias, and an MTP layer."""

from warmline.models.deepseek_v2 import MLA, Deepseek
from warmline.models.family import Family

DEFAULTS = MLA | {
    "first_k_dense_replace": 3,
    "max_position_embeddings": 4096,
    "n_group": 8,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 2.5,
    "topk_group": 4,
}
FAMILY = Family(Deepseek.trace, DEFAULTS, keep_in_fp32=("mlp.gate",))
