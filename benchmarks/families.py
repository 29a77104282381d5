"""How near other families come to Llama's rates of reading and multiplying, on random weights."""

import argparse
import json
import math
import tempfile
from pathlib import Path

import numpy as np

from report import print_row, spread
from warmline import LLM
from warmline.program.ops import Experts, Linear
from warmline.tools.bench.speed import Load, tokens_a_second

NAMES = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
# Layers are of their real shapes. The mixture has fewer than its 48, so that it fits in memory.
SHAPES = {
    "Llama 3.2 1B": (("llama", 128256, 2048, 8192, 16, 32, 8, 64), {}),
    "Qwen3-4B": (("qwen3", 151936, 2560, 9728, 36, 32, 8, 128), {}),
    "Gemma 3 1B": (("gemma3_text", 262144, 1152, 6912, 26, 4, 1, 256), {"sliding_window": 512}),
    "Qwen3.5-0.8B": (
        ("qwen3_5_text", 248320, 1024, 3584, 24, 8, 2, 256),
        {"linear_num_value_heads": 16},
    ),
    "Qwen3-30B-A3B, 8 layers": (
        ("qwen3_moe", 151936, 2048, 6144, 8, 32, 4, 128),
        {"moe_intermediate_size": 768},
    ),
}
PROMPT, STREAM = Load(1, 512, 0), Load(1, 4, 12)


def load(name: str) -> LLM:
    sizes, others = SHAPES[name]
    with tempfile.TemporaryDirectory() as folder:
        config = dict(zip(NAMES, sizes, strict=True)) | others | {"tie_word_embeddings": True}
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
    *body, head = (
        math.prod(op.weight.shape) * (op.slots if isinstance(op, Experts) else 1)
        for op in llm._loaded.plan.program.ops
        if isinstance(op, Linear | Experts)
    )
    reading = (sum(body) + head) * tokens_a_second(llm, STREAM, random)
    return reading / 1e9, sum(body) * tokens_a_second(llm, PROMPT, random) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SHAPES)[1:])
    parser.add_argument("--rounds", type=int, default=3)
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
