"""Python's share of decoding, the time to start, and resident memory. Linux only."""

import json
import os
import subprocess
import sys
import tempfile
import time

from models import LARGE, SMALL
from report import print_row, spread
from warmline import LLM, SamplingParams
from workspace import run

ROUNDS = 5


class TimedReplay:
    def __init__(self, replay) -> None:
        self._run, self.interrupt, self.seconds = replay.run, replay.interrupt, 0.0

    def run(self, *arguments):
        started = time.perf_counter()
        outcomes = self._run(*arguments)
        self.seconds += time.perf_counter() - started
        return outcomes


def python_share() -> None:
    print_row("Streams", "Percent of the time outside the native call, 135M", is_header=True)
    with tempfile.TemporaryDirectory() as state, LLM(SMALL, dtype="int8", state_dir=state) as llm:
        backend = llm._loaded.engine.backend
        replay = backend.replay = TimedReplay(backend.replay)
        for streams in (1, 16):
            shares = []
            for round in range(ROUNDS):
                prompts = [f"Story {round}, part {index}:" for index in range(streams)]
                replay.seconds, started = 0, time.perf_counter()
                llm.generate(
                    prompts, SamplingParams(max_tokens=128, ignore_eos=True), use_tqdm=False
                )
                shares.append(100 * (1 - replay.seconds / (time.perf_counter() - started)))
            print_row(str(streams), spread(shares, 1))


def start(state: str) -> tuple[float, float]:
    """Seconds from launching the command to its first token, and its peak resident megabytes."""
    command = (sys.executable, "-m", "warmline", "generate", LARGE, "The capital of France is")
    flags = ("--dtype", "int8", "--state-dir", state, "--max-tokens", "32", "--ignore-eos")
    started = time.perf_counter()
    with subprocess.Popen([*command, *flags], stdout=subprocess.PIPE) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - started
        _, _, usage = os.wait4(process.pid, 0)
    return seconds, usage.ru_maxrss * 1024 / 1e6


def starts() -> None:
    plan = json.loads(run(sys.executable, "-m", "warmline", "inspect", LARGE, "--json"))
    weights = plan["memory"]["weights"] / 1e6
    print_row(
        "1.7B", "Seconds to a token", f"Peak MB above {weights:.0f} of weights", is_header=True
    )
    with tempfile.TemporaryDirectory() as state:
        for name, count in (("First start", 1), ("Later starts", ROUNDS)):
            seconds, peaks = zip(*(start(state) for _ in range(count)), strict=True)
            print_row(name, spread(seconds), spread((peak - weights for peak in peaks), 0))


if __name__ == "__main__":
    starts()  # first, since a child's peak counts this process's memory when it was forked
    python_share()
