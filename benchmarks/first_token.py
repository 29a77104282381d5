"""Seconds from the command to its first token, against llama.cpp on the same GGUFs.

    python benchmarks/first_token.py PATH/TO/llama-completion MODEL.gguf...

The files are in the page cache. Both get a context of 4,096 tokens, since llama.cpp takes longer
with more. A first start has an empty state folder, so it also hashes the file.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from report import print_row, spread
from warmline.system.machine import usable_cores

PROMPT, CONTEXT = "The capital of France is", "4096"


def seconds_to_output(*command: object) -> float:
    started = time.perf_counter()
    with subprocess.Popen(
        [*map(str, command)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as process:
        is_answered = process.stdout.read(1)
        seconds = time.perf_counter() - started
        process.communicate()
    if process.returncode or not is_answered:
        sys.exit(f"failed: {process.args}")
    return seconds


def one_round(peer: Path, file: Path) -> tuple[float, float, float]:
    """llama.cpp's start, Warmline's first, and a later one."""
    theirs = seconds_to_output(
        *(peer, "-m", file, "-p", PROMPT, "-n", 1, "-c", CONTEXT, "-t", usable_cores()),
        *("--temp", 0, "-no-cnv", "--no-display-prompt"),
    )
    with tempfile.TemporaryDirectory() as state:
        command = (sys.executable, "-m", "warmline", "generate", file, PROMPT, "--state-dir", state)
        flags = ("--max-tokens", 1, "--max-model-len", CONTEXT, "--temperature", 0, "--no-chat")
        return theirs, seconds_to_output(*command, *flags), seconds_to_output(*command, *flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print_row("File", "llama.cpp, s", "First start over it", "Later start over it", is_header=True)
    for file in arguments.files:
        with file.open("rb") as opened:
            while opened.read(2**24):
                pass
        rounds = [one_round(arguments.peer, file) for _ in range(arguments.rounds)]
        print_row(
            file.name,
            spread(theirs for theirs, _, _ in rounds),
            spread(first / theirs for theirs, first, _ in rounds),
            spread(later / theirs for theirs, _, later in rounds),
        )


if __name__ == "__main__":
    main()
