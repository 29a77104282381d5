"""DeepSeek-V2 and V2-Lite: multi-head latent attention, and softmax-routed DeepSeekMoE."""

from warmline.models.family import Family
from warmline.models.layers.deepseek_moe import DeepseekMoeDecoder
from warmline.models.layers.mla import LatentAttentionDecoder


class Deepseek(LatentAttentionDecoder, DeepseekMoeDecoder):
    pass


MLA = {
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
DEFAULTS = MLA | {
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "scoring_func": "softmax",
    "topk_method": "greedy",
}
FAMILY = Family(Deepseek.trace, DEFAULTS, keep_in_fp32=("mlp.gate",))
