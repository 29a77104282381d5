"""GLM-4.7-Flash: the architecture of DeepSeek-V3, at 30B parameters."""

from warmline.models import deepseek_v3
from warmline.models.deepseek_v2 import Deepseek
from warmline.models.family import Family

DEFAULTS = deepseek_v3.DEFAULTS | {
    "first_k_dense_replace": 1,
    "max_position_embeddings": 202752,
    "n_group": 1,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "rms_norm_eps": 1e-5,
    "routed_scaling_factor": 1.8,
    "topk_group": 1,
    "v_head_dim": 256,
}
FAMILY = Family(Deepseek.trace, DEFAULTS, keep_in_fp32=("mlp.gate",))
