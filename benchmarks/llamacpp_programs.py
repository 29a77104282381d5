"""Runs the programs of a built llama.cpp, or of a fork such as ik_llama.cpp, on one GGUF."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from warmline.tools.bench.speed import Load
from workspace import run


@dataclass(frozen=True)
class Programs:
    name: str
    folder: Path
    file: Path
    threads: int
    flags: Sequence[str] = ()
    launcher: Sequence[str] = ()

    def speeds(self, loads: tuple[Load, ...]) -> list[float]:
        """One process, which warms itself, runs all the loads with one length of prompt."""
        rates = {}
        for length in {load.prompt_tokens for load in loads}:
            alike = [load for load in loads if load.prompt_tokens == length]
            streams = sorted({load.streams for load in alike})
            new_tokens = max(1, *(load.new_tokens for load in alike))
            printed = self._run(
                *("llama-batched-bench", "-c", streams[-1] * (length + new_tokens + 256)),
                *("-npp", length, "-ntg", new_tokens, "-npl", ",".join(map(str, streams))),
            )
            table = [row.split("|") for row in re.findall(r"^\| +\d.*", printed, re.MULTILINE)]
            for load in alike:
                row = table[streams.index(load.streams)]
                rates[load] = float(row[8 if load.new_tokens else 6])  # S_TG or S_PP
        return [rates[load] for load in loads]

    def write_logits(self, logits: Path, text: Path, chunks: int) -> None:
        """Of the second half of each 512 tokens."""
        self._perplexity(logits, "--chunks", chunks, "-f", text, "--no-escape")

    def accuracy(self, logits: Path) -> tuple[float, float]:
        """The mean KL divergence from those logits, and their own perplexity."""
        printed = self._perplexity(logits, "--kl-divergence")
        divergence, perplexity = (
            float(re.findall(rf"Mean +{name} *: *(\S+)", printed)[0])
            for name in ("KLD", r"PPL\(base\)")
        )
        return divergence, perplexity

    def _perplexity(self, logits: Path, *arguments: object) -> str:
        return self._run("llama-perplexity", "-c", 512, "--kl-divergence-base", logits, *arguments)

    def _run(self, program: str, *arguments: object) -> str:
        shared = ("-m", self.file, "-t", self.threads, "-tb", self.threads, *self.flags)
        return run(*self.launcher, self.folder / program, *map(str, (*shared, *arguments)))


def read_logits(file: Path) -> list[tuple[list[int], np.ndarray]]:
    """Each chunk that `write_logits` scored: its tokens, and a row of log probabilities each."""
    length, vocabulary, chunks = np.fromfile(file, "<i4", 3, offset=8).tolist()
    tokens = np.fromfile(file, "<i4", chunks * length, offset=20).reshape(chunks, length)
    row = [("step", "<f4", 1), ("least", "<f4", 1), ("steps", "<u2", vocabulary + vocabulary % 2)]
    rows = np.memmap(file, row, "r", 20 + tokens.nbytes).reshape(chunks, -1)
    return [
        (ids.tolist(), each["least"] + each["step"] * each["steps"][:, :vocabulary])
        for ids, each in zip(tokens, rows, strict=True)
    ]
