"""Sets up llama.cpp and OpenVINO, runs them in turn with Warmline, and prints the ratios."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import platformdirs

from models import LARGE, MEDIUM
from peer_llamacpp import LlamaCpp
from peer_openvino import OpenVino
from report import print_row, spread
from texts import standard_texts
from warmline import LLM
from warmline.machine import usable_cores
from warmline.measure.speed import STANDARD_LOADS, Load, tokens_a_second
from warmline.weights.folder import find_model
from workspace import run


class Warmline:
    name = "Warmline"

    def __init__(self, model: str, threads: int) -> None:
        self._llm = LLM(
            model,
            dtype="int8",
            threads=threads,
            enable_prefix_caching=False,
            speculative_model="none",
        )
        self._random = np.random.default_rng(0)
        self.speeds(STANDARD_LOADS)  # the peers are warmed too

    def speeds(self, loads: tuple[Load, ...]) -> list[float]:
        return [tokens_a_second(self._llm, load, self._random) for load in loads]


def compare_speed(engines: list[Warmline | LlamaCpp | OpenVino], rounds: int) -> None:
    rates = np.array([[engine.speeds(STANDARD_LOADS) for engine in engines] for _ in range(rounds)])
    ratios = rates[:, 0] / rates[:, 1:].max(axis=1)  # within a round, so that drift cancels
    print_row("Tokens a second", *(load.name for load in STANDARD_LOADS), is_header=True)
    for engine, medians in zip(engines, np.median(rates, axis=0), strict=True):
        print_row(engine.name, *(f"{rate:.1f}" for rate in medians))
    print_row("Ratio to the faster peer", *map(spread, ratios.T))


def compare_accuracy(model: str, peer: LlamaCpp, texts: dict[str, Path], chunks: int) -> None:
    columns = ("Warmline int8", "llama.cpp Q8_0", "float32 perplexity in each")
    print_row("KL from float32", *columns, is_header=True)
    for name, text in texts.items():
        command = (sys.executable, "-m", "warmline", "quality", model, text, "--dtype", "int8")
        ours = json.loads(run(*command, "--max-chunks", str(chunks), "--json").splitlines()[-1])
        divergence, perplexity = peer.accuracy(text, chunks)
        # Equal perplexities show that both scored the same tokens.
        perplexities = f"{ours['float32_perplexity']:.2f}, {perplexity:.2f}"
        print_row(name, f"{ours['kl_divergence']:.5f}", f"{divergence:.5f}", perplexities)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[MEDIUM, LARGE], help="hub ids or folders")
    parser.add_argument("--rounds", type=int, default=5, help="of speed; 0 for none")
    parser.add_argument("--chunks", type=int, default=3, help="of 512 tokens a text; 0 for none")
    parser.add_argument("--text", type=Path, action="append", default=[], help="one more text")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument(
        "--workspace", type=Path, default=platformdirs.user_cache_path("warmline-peers")
    )
    arguments = parser.parse_args()

    for model in arguments.models:
        print(f"\n### {model}, threads: {arguments.threads}")
        checkpoint = find_model(model, None, with_weights=True)
        setup = (arguments.workspace, checkpoint, Path(model).name, arguments.threads)
        llamacpp = LlamaCpp(*setup)
        if arguments.rounds:
            engines = [Warmline(model, arguments.threads), llamacpp, OpenVino(*setup)]
            compare_speed(engines, arguments.rounds)
            del engines
        if arguments.chunks:
            texts = standard_texts(arguments.workspace, llamacpp.source)
            texts |= {text.name: text for text in arguments.text}
            compare_accuracy(model, llamacpp, texts, arguments.chunks)


if __name__ == "__main__":
    main()
