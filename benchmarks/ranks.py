"""Two ranks of one thread against one rank of two, and what a rank holds and gathers."""

import argparse
from contextlib import ExitStack

import numpy as np
import psutil

from models import LARGE, MEDIUM
from report import print_row, spread
from warmline import LLM, SamplingParams
from warmline.program.ops import AllGather
from warmline.program.sharding import shard
from warmline.runtime.loader import ModelPlan
from warmline.runtime.options import Options
from warmline.tools.bench.speed import Load, tokens_a_second

PLAIN = {"dtype": "int8", "enable_prefix_caching": False, "speculative_model": "none"}
TWO = {"tensor_parallel_size": 2, "threads": 1}


def speed(rounds: int) -> None:
    random = np.random.default_rng(0)
    with ExitStack() as stack:
        settings = ({"threads": 2}, TWO, TWO | {"num_scheduler_steps": 1})
        llms = [stack.enter_context(LLM(MEDIUM, **PLAIN, **options)) for options in settings]
        print_row(
            "360M",
            "One rank, tokens a second",
            "Two ranks over one",
            "Multi-step's gain with two",
            is_header=True,
        )
        for load in (Load(1, 16, 48), Load(16, 4, 24)):
            one, two, single_steps = np.array(
                [[tokens_a_second(llm, load, random) for llm in llms] for _ in range(rounds)]
            ).T
            print_row(load.name, spread(one, 1), spread(two / one), spread(two / single_steps))


def shares() -> None:
    whole = ModelPlan(LARGE, Options(**PLAIN))
    with LLM(LARGE, **PLAIN, **TWO) as llm:
        llm.generate("Hello", use_tqdm=False, sampling_params=SamplingParams(max_tokens=4))
        resident = [
            sum(m.rss for m in rank.memory_maps() if m.path.endswith(".packed"))
            for rank in psutil.Process().children()
            if "template_child" not in rank.cmdline()[-1]
        ]
    gathers = [op for op in shard(whole.program, 0, 2).ops if isinstance(op, AllGather)]
    print_row("1.7B, two ranks", "Result", is_header=True)
    print_row(
        "Each rank's resident share of the weights",
        ", ".join(f"{size / whole.memory.weights:.0%}" for size in resident),
    )
    print_row("Gathers in a round", str(len(gathers)))
    print_row(
        "Kilobytes gathered for a row", f"{sum(op.output.width for op in gathers) * 4 / 1e3:.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    speed(parser.parse_args().rounds)
    shares()


if __name__ == "__main__":
    main()
