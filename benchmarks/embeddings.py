"""Texts a second, and one query's time, against the engines that serve embeddings on CPUs.

The model must be a BERT that pools by the mean. Each peer runs in a process of its own, gets
batches sorted by length, and is given the batch size that suits it best. Tokenizing is timed.
"""

import argparse
import json
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np
from tokenizers import Tokenizer

from embedding_texts import OTHERS, mixed_lengths
from report import print_row, spread
from warmline import LLM
from workspace import TORCH, WORKSPACE, make_environment, once

PEERS = {
    "sentence_transformers": "sentence-transformers, float32",
    "onnxruntime": "ONNX Runtime, int8",
    "openvino": "OpenVINO, int8",
    "llamacpp": "llama.cpp, Q8_0",
}
PACKAGES = (
    TORCH,
    "sentence-transformers",
    "sentencepiece",
    "onnx",
    "onnxruntime",
    "openvino",
    "nncf",
)
QUERY = "how do I reset a forgotten password"
BATCH_SIZES = (1, 4, 16)
IDLE_SECONDS = 0.2  # for the last engine's threads to stop spinning


class Warmline:
    name = "Warmline"

    def __init__(self, llm: LLM) -> None:
        self._llm = llm

    def run(self, texts: list[str], repeats: int = 1) -> tuple[float, np.ndarray]:
        seconds = []
        for _ in range(repeats):
            started = time.perf_counter()
            outputs = self._llm.embed(texts, use_tqdm=False)
            seconds.append(time.perf_counter() - started)
        return median(seconds), np.array([output.outputs.embedding for output in outputs])


class Peer:
    def __init__(self, name: str, process: subprocess.Popen[str], folder: Path) -> None:
        self.name, self._process, self._folder, self.size = name, process, folder, 1
        if process.stdout.readline() != "ready\n":
            raise SystemExit(f"{name} did not start")

    def choose_batch_size(self, texts: list[str]) -> None:
        """Each runs twice, since some engines compile kernels for a shape on first seeing it."""
        seconds = {}
        for self.size in BATCH_SIZES:
            seconds[self.size] = min(self.run(texts)[0] for _ in range(2))
            if seconds[self.size] > min(seconds.values()):
                break  # larger batches only add padding
        self.size = min(seconds, key=seconds.get)

    def run(self, texts: list[str], repeats: int = 1) -> tuple[float, np.ndarray]:
        job = {"texts": texts, "size": self.size, "repeats": repeats}
        print(json.dumps(job), file=self._process.stdin, flush=True)
        seconds = json.loads(self._process.stdout.readline())
        return median(seconds), np.load(self._folder / "vectors.npy")


def cosines(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="a checkout, built in build/")
    parser.add_argument("--python", type=Path, help="of an environment that has the peers")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=[*PEERS])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--texts", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    home = WORKSPACE / "embeddings"
    python = (
        args.python
        or once(home / "venv", lambda to: make_environment(to, *PACKAGES)) / "bin/python"
    )
    (folder := home / Path(args.model).name).mkdir(parents=True, exist_ok=True)

    with ExitStack() as stack:
        llm = stack.enter_context(LLM(args.model, threads=args.threads))
        model = llm._loaded.plan.source.path
        tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        tokenizer.no_truncation()
        texts = mixed_lengths(tokenizer, args.texts, 10, 256)
        checked = [*texts[:32], *OTHERS]
        with LLM(args.model, dtype="float32", threads=args.threads) as exact:
            _, expected = Warmline(exact).run(checked)

        engines: list[Warmline | Peer] = [Warmline(llm)]
        for name in args.peers:
            worker = (python, Path(__file__).with_name("embedding_peers.py"), name, model)
            command = [*map(str, (*worker, args.threads, folder, args.llama_cpp))]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            peer = Peer(
                PEERS[name], stack.enter_context(subprocess.Popen(command, **pipes)), folder
            )
            peer.choose_batch_size(texts)
            engines.append(peer)

        rates, waits = np.zeros((2, len(engines), args.rounds + 1))  # the first round warms up
        for round in range(args.rounds + 1):
            for index, engine in enumerate(engines):
                time.sleep(IDLE_SECONDS)
                rates[index, round] = len(texts) / engine.run(texts)[0]
                waits[index, round] = 1000 * engine.run([QUERY], repeats=30)[0]

        columns = ("Texts a second", "Warmline's ratio", "One query, ms", "Least cosine", "Mean")
        print_row("Engine", *columns, is_header=True)
        for engine, rate, wait in zip(engines, rates[:, 1:], waits[:, 1:], strict=True):
            found = cosines(engine.run(checked)[1], expected)
            name = engine.name + (f", by {engine.size}" if isinstance(engine, Peer) else "")
            ratio = spread(rates[0, 1:] / rate) if isinstance(engine, Peer) else ""
            accuracy = (f"{found.min():.4f}", f"{found.mean():.4f}")
            print_row(name, spread(rate, 0), ratio, spread(wait), *accuracy)


if __name__ == "__main__":
    main()
