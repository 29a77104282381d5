"""Counts how each stage is cut for more threads than this machine has, and the speed-up it bounds.

One thread runs every task. A job of n tasks, taken as equal, needs ceil(n / threads) turns, and
what lies outside jobs is serial. It is a bound: memory bandwidth and barriers cost nothing here.
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from models import LARGE
from report import print_row
from warmline import LLM, SamplingParams
from warmline.tools.bench.profile import stage_kind

PROMPT_TOKENS, NEW_TOKENS = 512, 8

Job = tuple[int, float]  # tasks and seconds; with no tasks, the end of a stage and its whole time


def observe(model: str, dtype: str, threads: int) -> tuple[list[str], list[Job]]:
    """The kind of each stage of a round, and the jobs of a prompt and then of each new token."""
    with LLM(
        model,
        dtype=dtype,
        threads=threads,
        max_model_len=2 * PROMPT_TOKENS,
        max_num_batched_tokens=PROMPT_TOKENS,
        num_scheduler_steps=1,
        enable_prefix_caching=False,
        speculative_model="none",
    ) as llm:
        backend, plan, jobs = llm._loaded.engine.backend, llm._loaded.plan, []
        prompt = np.random.default_rng(0).integers(plan.model_config.vocabulary, size=PROMPT_TOKENS)
        params = SamplingParams(max_tokens=1 + NEW_TOKENS, temperature=0.8, seed=0, ignore_eos=True)
        backend.replay.observe(lambda *job: jobs.append(job))
        llm.generate(prompt.tolist(), params, use_tqdm=False)
        backend.replay.observe(None)
        stages = [stage_kind(ops, plan.program.head.name) for ops, _ in backend.stage_seconds()]
    return ["planning", *stages], jobs


def count_stages(jobs: list[Job], threads: int) -> Iterator[tuple[float, ...]]:
    """For each: tasks, jobs, barriers, and seconds in all, in serial, and on so many threads."""
    own: list[Job] = []
    for tasks, seconds in jobs:
        if tasks:
            own.append((tasks, seconds))
            continue
        shared = [(n, taken) for n, taken in own if n > 1]
        serial = seconds - sum(taken for _, taken in shared)
        least = serial + sum(taken * math.ceil(n / threads) / n for n, taken in shared)
        yield sum(n for n, _ in own), len(own), len(shared), seconds, serial, least
        own = []


def cells(counts: np.ndarray) -> list[str]:
    tasks, jobs, barriers, seconds, serial, least = counts
    shares = [f"{serial / seconds:.1%}", f"{seconds / least:.1f}"]
    return [f"{tasks / jobs:,.0f}", f"{barriers:.0f}", *shares]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=LARGE)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--threads", type=int, nargs="+", default=[16, 64])
    given = parser.parse_args()
    tables = {"Decoding a token": defaultdict(list), "The prompt": defaultdict(list)}
    planning = []
    for threads in given.threads:
        kinds, jobs = observe(given.model, given.dtype, threads)
        rounds = np.reshape([*count_stages(jobs, threads)], (1 + NEW_TOKENS, len(kinds), -1))
        planning += rounds[1:, 0, 3].tolist()
        for table, counts in zip(
            tables.values(), (np.median(rounds[1:], axis=0), rounds[0]), strict=True
        ):
            for kind in dict.fromkeys(kinds[1:]):
                table[kind] += cells(counts[np.array(kinds) == kind].sum(axis=0))
            table["All"] += cells(counts[1:].sum(axis=0))
    for name, table in tables.items():
        columns = ("{} threads: tasks a job", "Barriers", "Serial", "Bound")
        print_row(name, *(c.format(n) for n in given.threads for c in columns), is_header=True)
        for kind, row in table.items():
            print_row(kind, *row)
    print(f"\nBetween steps: {1000 * np.median(planning):.2f} ms")


if __name__ == "__main__":
    main()
