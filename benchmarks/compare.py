"""Sets up llama.cpp and OpenVINO, runs them in turn with Warmline, and prints the ratios.

With WARMLINE_ISA set, the peer is llama.cpp alone, built for that instruction set.
"""

import argparse
import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from llamacpp_programs import Programs
from models import LARGE, MEDIUM
from peer_llamacpp import LlamaCpp
from peer_openvino import OpenVino
from report import print_row, spread
from warmline import LLM
from warmline.system.machine import usable_cores
from warmline.tools.bench.profile import ceiling_rate, measure_ceilings
from warmline.tools.bench.speed import STANDARD_LOADS, Load, tokens_a_second
from warmline.weights.sources.locate import locate
from workspace import WORKSPACE

LONG_LOADS = (Load(1, 4096, 0), Load(1, 4096, 24))
FASTEST_GGUF = {8: "Q8_0", 4: "Q4_0"}


def compare(
    llm: LLM, peers: Sequence[LlamaCpp | Programs | OpenVino], loads: tuple[Load, ...], rounds: int
):
    random = np.random.default_rng(0)
    tokens_a_second(llm, Load(1, 512, 2), random)  # the peers are warmed too
    rates, shares = [], []
    for _ in range(rounds):
        tokens_a_second(llm, Load(1, 16, 2), random)  # in case idle weights were paged out
        ours = [tokens_a_second(llm, load, random) for load in loads]
        ceilings = measure_ceilings(llm)
        shares.append(np.divide(ours, [ceiling_rate(llm, load, ceilings) for load in loads]))
        rates.append([ours, *(peer.speeds(loads) for peer in peers)])
    ratios = np.array([ours / np.max(theirs, axis=0) for ours, *theirs in rates])
    print_row("Tokens a second", *(load.name for load in loads), is_header=True)
    names = ["Warmline", *(peer.name for peer in peers)]
    for name, medians in zip(names, np.median(rates, axis=0), strict=True):
        print_row(name, *(f"{rate:.1f}" for rate in medians))
    print_row("Ratio to the faster peer", *map(spread, ratios.T))
    print_row("Share of the ceiling", *map(spread, np.transpose(shares)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[MEDIUM, LARGE], help="hub ids or folders")
    parser.add_argument("--bits", type=int, nargs="+", choices=(8, 4), default=(8, 4))
    parser.add_argument("--long", action="store_true", help="4,096 tokens, against llama.cpp")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=usable_cores())
    arguments, isa = parser.parse_args(), os.environ.get("WARMLINE_ISA")

    for model in arguments.models:
        setup = (WORKSPACE, locate(model).downloaded().path, Path(model).name, arguments.threads)
        for bits in arguments.bits:
            print(f"\n### {model}, {bits} bits, threads: {arguments.threads}")
            with ExitStack() as stack:
                peers: list[LlamaCpp | OpenVino] = [LlamaCpp(*setup, FASTEST_GGUF[bits], isa)]
                if not (isa or arguments.long):
                    peers.append(stack.enter_context(closing(OpenVino(*setup, f"int{bits}"))))
                llm = LLM(
                    model,
                    dtype=f"int{bits}",
                    threads=arguments.threads,
                    enable_prefix_caching=False,
                    speculative_model="none",
                )
                loads = LONG_LOADS if arguments.long else STANDARD_LOADS
                compare(stack.enter_context(llm), peers, loads, arguments.rounds)


if __name__ == "__main__":
    main()
