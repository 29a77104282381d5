"""Random weights of Llama 3 8B's shapes on a GPU, against its bandwidth and against a peer."""

import json
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import transformers

from report import print_row, spread
from warmline import LLM
from warmline.tools.bench.speed import Load, tokens_a_second

CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 1024,
}
ONE, MANY, ROUNDS = Load(1, 8, 128), Load(64, 8, 128), 3

Generate = Callable[[list[list[int]], int], object]


def bandwidth() -> float:
    """Bytes read a second."""
    values, times = torch.ones(2**30, device="cuda"), []
    for _ in range(5):
        started = time.perf_counter()
        values.sum().item()
        times.append(time.perf_counter() - started)
    return values.nbytes / min(times)


def vllm_peer(folder: str) -> Generate:
    import vllm

    llm = vllm.LLM(
        folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        dtype="bfloat16",
        gpu_memory_utilization=0.4,
        enable_prefix_caching=False,
    )

    def generate(prompts: list[list[int]], tokens: int) -> object:
        params = vllm.SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
        return llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)

    return generate


def transformers_peer(folder: str) -> Generate:
    """A static cache makes `generate` compile its decoding step."""
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(folder), dtype=torch.bfloat16
        )

    def generate(prompts: list[list[int]], tokens: int) -> object:
        ids, lengths = (
            torch.tensor(prompts, device="cuda"),
            {"min_new_tokens": tokens, "max_new_tokens": tokens},
        )
        return model.generate(ids, cache_implementation="static", **lengths).tolist()

    return generate


def peer_speed(generate: Generate, random: np.random.Generator) -> float:
    def seconds(tokens: int) -> float:
        started = time.perf_counter()
        generate(random.integers(10**5, size=(MANY.streams, MANY.prompt_tokens)).tolist(), tokens)
        return time.perf_counter() - started

    return MANY.streams * MANY.new_tokens / (seconds(1 + MANY.new_tokens) - seconds(1))


def main() -> None:
    random, ceiling = np.random.default_rng(0), bandwidth()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        name, make = (
            ("vLLM", vllm_peer) if find_spec("vllm") else ("transformers", transformers_peer)
        )
        peer = make(folder)
        peer_speed(peer, random)
        options = {
            "enable_prefix_caching": False,
            "speculative_model": "none",
            "kv_cache_memory_bytes": 4 * 10**9,
        }
        with LLM(folder, device="cuda", dtype="bfloat16", load_format="dummy", **options) as llm:
            read = (
                llm._loaded.plan.memory.weights - 2 * CONFIG["vocab_size"] * CONFIG["hidden_size"]
            )
            one, many, theirs = np.array(
                [
                    (
                        *(tokens_a_second(llm, load, random) for load in (ONE, MANY)),
                        peer_speed(peer, random),
                    )
                    for _ in range(ROUNDS)
                ]
            ).T
    print_row(torch.cuda.get_device_name(), "Tokens a second", "Ratio", is_header=True)
    print_row(
        f"1 stream, over {ceiling / 1e9:.0f} GB/s", spread(one, 0), spread(one * read / ceiling)
    )
    print_row(f"64 streams, over {name}", spread(many, 0), spread(many / theirs))


if __name__ == "__main__":
    main()
