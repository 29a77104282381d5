"""Sets up llama.cpp and OpenVINO, runs them in turn with Warmline, and prints the ratios.

With WARMLINE_ISA set, the peer is llama.cpp alone, built for that instruction set.
"""

import argparse
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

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

Peer = LlamaCpp | Programs | OpenVino


class Matchup(NamedTuple):
    """Warmline on some weights, and the peers whose fastest it is divided by."""

    name: str
    llm: LLM
    peers: Sequence[Peer]


def compare(matchups: Sequence[Matchup], loads: tuple[Load, ...], rounds: int) -> None:
    """Each engine runs once in a round, even if it is a peer in several matchups."""
    random = np.random.default_rng(0)
    peers = {peer.name: peer for matchup in matchups for peer in matchup.peers}
    rates, ceilings = defaultdict(list), defaultdict(list)
    for _, llm, _ in matchups:
        tokens_a_second(llm, Load(1, 512, 2), random)  # the peers are warmed too
    for _ in range(rounds):
        for name, llm, _ in matchups:
            tokens_a_second(llm, Load(1, 16, 2), random)  # in case idle weights were paged out
            rates[name].append([tokens_a_second(llm, load, random) for load in loads])
            machine = measure_ceilings(llm)
            ceilings[name].append([ceiling_rate(llm, load, machine) for load in loads])
        for name, peer in peers.items():
            rates[name].append(peer.speeds(loads))

    print_row("Tokens a second", *(load.name for load in loads), is_header=True)
    for name, each in rates.items():
        print_row(name, *(f"{rate:.1f}" for rate in np.median(each, axis=0)))
    for name, _, its_peers in matchups:
        ours, fastest = np.array(rates[name]), np.max([rates[p.name] for p in its_peers], axis=0)
        print_row(f"{name}, over the fastest peer", *map(spread, (ours / fastest).T))
        print_row("Its share of the ceiling", *map(spread, (ours / ceilings[name]).T))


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
                peers: list[Peer] = [LlamaCpp(*setup, FASTEST_GGUF[bits], isa)]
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
                matchup = Matchup("Warmline", stack.enter_context(llm), peers)
                compare([matchup], loads, arguments.rounds)


if __name__ == "__main__":
    main()
