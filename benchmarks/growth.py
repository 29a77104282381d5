"""How the 360M model's cost grows with the load, and what a busy neighbour or no load costs."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from models import MEDIUM
from report import print_row, spread
from warmline import LLM
from warmline.program.ops import Attention, Linear
from warmline.tools.bench.speed import STANDARD_LOADS, Load, tokens_a_second

TENFOLD = {
    "A prompt of 5,120 tokens over one of 512": (Load(1, 512, 0), Load(1, 5120, 0)),
    "160 streams over 16": (Load(16, 4, 8), Load(160, 4, 8)),
}


def arithmetic(llm: LLM, load: Load) -> float:
    """Multiply-adds a token. Attention's count twice, as they are of 16 bits and the rest of 8."""
    program = llm._loaded.plan.program
    seen = load.prompt_tokens + load.new_tokens / 2 if load.new_tokens else load.prompt_tokens / 2
    linears = [op for op in program.ops if isinstance(op, Linear)]
    weights = sum(np.prod(op.weight.shape) for op in linears[: None if load.new_tokens else -1])
    queries = sum(op.output.width for op in program.ops if isinstance(op, Attention))
    return weights + 2 * 2 * queries * seen  # keys, and values


@contextmanager
def busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        os.sched_setaffinity(neighbour.pid, {max(os.sched_getaffinity(0))})
        try:
            yield
        finally:
            neighbour.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, random = range(parser.parse_args().rounds), np.random.default_rng(0)
    plain = {"dtype": "int8", "enable_prefix_caching": False, "speculative_model": "none"}
    with LLM(MEDIUM, max_num_seqs=160, max_num_batched_tokens=640, **plain) as llm:

        def rates(*loads: Load) -> np.ndarray:
            return np.array([tokens_a_second(llm, load, random) for load in loads])

        rates(*STANDARD_LOADS)
        print_row("Beside a busy process", *(load.name for load in STANDARD_LOADS), is_header=True)
        shares = []
        for _ in rounds:
            quiet = rates(*STANDARD_LOADS)
            with busy_core():
                shares.append(rates(*STANDARD_LOADS) / quiet)
        print_row("Share of the quiet speed", *map(spread, np.transpose(shares)))

        print_row("Cost of a token", "In time", "In arithmetic", is_header=True)
        for name, (usual, tenfold) in TENFOLD.items():
            times = [np.divide(*rates(usual, tenfold)) for _ in rounds]
            growth = arithmetic(llm, tenfold) / arithmetic(llm, usual)
            print_row(name, spread(times), f"{growth:.2f}")

        time.sleep(0.1)
        before = time.process_time()
        time.sleep(5)
        print(f"\nIdle for 5 s: {1000 * (time.process_time() - before):.1f} ms of processor time")


if __name__ == "__main__":
    main()
