"""A tiny checkpoint of each family. A line here puts a family through the suites that use them."""

from copy import deepcopy

import transformers

import tiny

WINDOW = {"sliding_window": 37}
SLIDING, FULL, RECURRENT = "sliding_attention", "full_attention", "linear_attention"
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 36}
GEMMA = WINDOW | {"num_hidden_layers": 3, "layer_types": [SLIDING, FULL, SLIDING]}
GEMMA4 = WINDOW | {
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL, SLIDING, FULL],
    "global_head_dim": 32,
    "vocab_size_per_layer_input": tiny.VOCABULARY,
    "final_logit_softcapping": 4.0,
}
GEMMA4_UNIFIED = WINDOW | {
    "layer_types": [SLIDING, FULL],
    "global_head_dim": 32,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
GRANITE = {
    "attention_multiplier": 0.3,
    "embedding_multiplier": 3.0,
    "logits_scaling": 1.5,
    "residual_multiplier": 0.4,
}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
GPT_OSS = WINDOW | {
    "intermediate_size": 36,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "rope_parameters": YARN | {"truncate": False},
    "swiglu_limit": 1.5,  # which a third of the activations pass
}
QWEN35 = {
    "num_hidden_layers": 3,
    "layer_types": [RECURRENT, FULL, RECURRENT],
    "head_dim": 24,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.5, 2.0],
    "long_factor": [2.0, 3.0, 4.0],
    "factor": 2.0,
}
DEEPSEEK_MOE = {
    "first_k_dense_replace": 1,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 36,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
MLA = DEEPSEEK_MOE | {
    "num_key_value_heads": 6,
    "kv_lora_rank": 84,
    "q_lora_rank": 40,
    "qk_nope_head_dim": 14,
    "qk_rope_head_dim": 12,
    "head_dim": 12,
    "v_head_dim": 34,
}
GRANITE4 = GRANITE | {
    "layer_types": [RECURRENT, FULL],
    "mamba_n_heads": 8,
    "mamba_d_state": 12,
    "mamba_chunk_size": 32,
    "intermediate_size": 36,
    "shared_intermediate_size": 50,
    "num_local_experts": 5,
}
NEMOTRON = DEEPSEEK_MOE | {
    "num_hidden_layers": 4,
    "layers_block_type": [RECURRENT, "moe", FULL, "mlp"],
    "mamba_num_heads": 4,
    "mamba_head_dim": 20,
    "ssm_state_size": 12,
    "n_groups": 2,
    "chunk_size": 32,
    "moe_shared_expert_intermediate_size": 50,
}
LFM2 = {"layer_types": ["conv", FULL]}

FAMILIES = {
    "llama": ("llama", {}),
    "mistral": ("mistral", WINDOW),
    "mixtral": ("mixtral", {"num_local_experts": 4, "intermediate_size": 148}),
    "qwen2": ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [1]}),
    "phi3": (
        "phi3",
        WINDOW
        | {"head_dim": 12, "rope_parameters": LONGROPE, "original_max_position_embeddings": 512},
    ),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "gemma3": ("gemma3_text", GEMMA | {"num_key_value_heads": 1}),
    "gemma4_small": (
        "gemma4_text",
        GEMMA4
        | {
            "hidden_size_per_layer_input": 10,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
        },
    ),
    "gemma4_large": (
        "gemma4_text",
        GEMMA4
        | {
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 3,
            "enable_moe_block": True,
            "num_experts": 5,
            "top_k_experts": 2,
            "moe_intermediate_size": 36,
        },
    ),
    "gemma4_unified": ("gemma4_unified_text", GEMMA4_UNIFIED),
    "gemma2": ("gemma2", WINDOW | {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 4.0}),
    "granite": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granitemoe": ("granitemoe", GRANITE | {"num_local_experts": 5, "intermediate_size": 36}),
    "gpt_oss": ("gpt_oss", GPT_OSS),
    "ministral": ("ministral", WINDOW | {"layer_types": [FULL, SLIDING]}),
    "ministral3": ("ministral3", {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.3}}),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", WINDOW | {"layer_types": [SLIDING, FULL], "rope_scaling": YARN}),
    "qwen2_moe": (
        "qwen2_moe",
        EXPERTS | WINDOW | {"shared_expert_intermediate_size": 50, "use_sliding_window": True},
    ),
    "qwen3_5": ("qwen3_5_text", QWEN35),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN35 | EXPERTS | {"shared_expert_intermediate_size": 50}),
    "qwen3_next": (
        "qwen3_next",
        QWEN35 | EXPERTS | {"shared_expert_intermediate_size": 50, "mlp_only_layers": [0, 1]},
    ),
    "deepseek_v2": (
        "deepseek_v2",
        MLA
        | {
            "q_lora_rank": None,
            "topk_method": "group_limited_greedy",
            "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
        },
    ),
    "deepseek_v3": ("deepseek_v3", MLA),
    "glm4": ("glm4", {}),
    "glm4_moe": ("glm4_moe", DEEPSEEK_MOE | {"attention_bias": True, "use_qk_norm": True}),
    "glm4_moe_lite": ("glm4_moe_lite", MLA | {"n_group": 1, "topk_group": 1}),
    "granitemoehybrid": ("granitemoehybrid", GRANITE4),
    "nemotron_h": ("nemotron_h", NEMOTRON),
    "lfm2": ("lfm2", LFM2 | {"conv_bias": True, "block_multiple_of": 30}),
    "lfm2_moe": ("lfm2_moe", LFM2 | EXPERTS | {"num_dense_layers": 1}),
}
# These have no op that another family lacks, so the slowest suite runs them in one precision.
RECOMBINED = {"deepseek_v2", "glm4", "glm4_moe", "glm4_moe_lite", "lfm2", "lfm2_moe", "qwen3_next"}


def config_of(name, **changes):
    model_type, fields = FAMILIES[name]
    return transformers.AutoConfig.for_model(
        model_type, **deepcopy(tiny.TOKENS | tiny.LLAMA | fields | changes)
    )


def save_family(name, folder, **changes):
    return tiny.save(
        folder, transformers.AutoModelForCausalLM.from_config, config_of(name, **changes)
    )
