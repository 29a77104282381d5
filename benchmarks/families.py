"""How near other families come to Llama's rates of reading and multiplying, on random weights."""

import argparse
import json
import math
import tempfile
from pathlib import Path

import numpy as np

from report import print_row, spread
from warmline import LLM
from warmline.program.ops import Experts, Linear, Stateful
from warmline.tools.bench.speed import Load, tokens_a_second

NAMES = (
    "model_type",
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
VOCABULARY = 2048  # so that the head, which is the same in every family, hides nothing
EXPERTS = 16  # a token reads as many as it really does, but there are fewer to choose from
DEEPSEEK = {"first_k_dense_replace": 0, "n_routed_experts": EXPERTS}
GRANITE = {"layer_types": ["mamba"] * 9 + ["attention"], "mamba_d_state": 128, "mamba_n_heads": 48}
LFM2: dict[str, object] = {"layer_types": ["conv", "conv", "full_attention", "conv"]}
# Layers have their real widths. Each model keeps enough of them to be far larger than any cache.
SHAPES: dict[str, tuple[tuple[object, ...], dict[str, object]]] = {
    "Llama 3.2 1B": (("llama", 4, 2048, 8192, 32, 8, 64), {}),
    "Qwen3-4B": (("qwen3", 3, 2560, 9728, 32, 8, 128), {}),
    "Gemma 3 1B": (("gemma3_text", 12, 1152, 6912, 4, 1, 256), {"sliding_window": 512}),
    "Qwen3.5-0.8B": (("qwen3_5_text", 12, 1024, 3584, 8, 2, 256), {"linear_num_value_heads": 16}),
    "Qwen3-30B-A3B": (
        ("qwen3_moe", 4, 2048, 6144, 32, 4, 128),
        {"num_experts": EXPERTS, "moe_intermediate_size": 768},
    ),
    "gpt-oss-20B": (("gpt_oss", 2, 2880, 2880, 64, 8, 64), {"num_local_experts": EXPERTS // 2}),
    "DeepSeek-V2-Lite": (
        ("deepseek_v2", 3, 2048, 10944, 16, 16, 64),
        DEEPSEEK | {"moe_intermediate_size": 1408, "num_experts_per_tok": 6, "q_lora_rank": None},
    ),
    "GLM-4.7-Flash": (
        ("glm4_moe_lite", 3, 2048, 10240, 20, 20, 64),
        DEEPSEEK | {"moe_intermediate_size": 1536},
    ),
    "Granite 4.0 H Tiny": (
        ("granitemoehybrid", 10, 1536, 512, 12, 4, 128),
        GRANITE | {"num_local_experts": EXPERTS, "num_experts_per_tok": 6},
    ),
    "Nemotron 3 Nano": (
        ("nemotron_h", 7, 2688, 1856, 32, 2, 128),
        DEEPSEEK
        | {"hybrid_override_pattern": "MEMEM*E", "mamba_num_heads": 64, "num_experts_per_tok": 6}
        | {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712},
    ),
    "LFM2-1.2B": (("lfm2", 4, 2048, 12288, 32, 8, 64), LFM2),
    "LFM2-8B-A1B": (
        ("lfm2_moe", 4, 2048, 7168, 32, 8, 64),
        LFM2 | {"num_dense_layers": 0, "num_experts": EXPERTS // 2, "moe_intermediate_size": 1792},
    ),
    "Qwen3-Next": (
        ("qwen3_next", 4, 2048, 5120, 16, 2, 256),
        {"num_experts": 2 * EXPERTS, "moe_intermediate_size": 512}
        | {"shared_expert_intermediate_size": 512},
    ),
}
PROMPT, STREAM = Load(1, 512, 0), Load(1, 4, 32)


def load(name: str) -> LLM:
    sizes, others = SHAPES[name]
    with tempfile.TemporaryDirectory() as folder:
        config = dict(zip(NAMES, sizes, strict=True)) | others | {"vocab_size": VOCABULARY}
        Path(folder, "config.json").write_text(json.dumps(config))
        return LLM(
            folder,
            load_format="dummy",
            dtype="int8",
            max_model_len=1024,
            enable_prefix_caching=False,
            speculative_model="none",
        )


def rates(llm: LLM, random: np.random.Generator) -> tuple[float, float]:
    """Billions a second: weights read by one stream, and multiply-adds of a prompt's linears."""
    ops = llm._loaded.plan.program.ops
    sizes = [
        math.prod(op.weight.shape) * (op.slots if isinstance(op, Experts) else 1)
        if isinstance(op, Linear | Experts)
        else 0
        for op in ops
    ]
    # What follows the last op that stores state runs on a prompt's last token alone.
    last = max(index for index, op in enumerate(ops) if isinstance(op, Stateful))
    reading = sum(sizes) * tokens_a_second(llm, STREAM, random)
    return reading / 1e9, sum(sizes[:last]) * tokens_a_second(llm, PROMPT, random) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SHAPES)[1:])
    parser.add_argument("--rounds", type=int, default=5)
    given, random = parser.parse_args(), np.random.default_rng(0)
    print_row(
        "Shapes", "GB/s read", "Over Llama's", "G multiply-adds/s", "Over Llama's", is_header=True
    )
    with load("Llama 3.2 1B") as llama:
        for name in given.names:
            with load(name) as llm:
                found = np.array(
                    [[rates(each, random) for each in (llm, llama)] for _ in range(given.rounds)]
                )
            cells = [cell for own, base in found.T for cell in (spread(own, 1), spread(own / base))]
            print_row(name, *cells)


if __name__ == "__main__":
    main()
