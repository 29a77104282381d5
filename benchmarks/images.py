"""Seconds to the first token about a new image, against llama.cpp on the same GGUF and mmproj.

    python benchmarks/images.py PATH/TO/llama-mtmd-cli MODEL.gguf MMPROJ.gguf

Both are timed from when the model is loaded and warm, and both decode and resize the file. Each
round has a picture that neither has seen. Warmline is then asked a second question about it.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from PIL import Image, ImageDraw

from report import print_row, spread
from warmline import LLM, SamplingParams
from warmline.system.machine import usable_cores

CONTEXT = 4096
QUESTIONS = ("What does this picture show?", "Which colours does it have?")
LOADED = b"For normal use cases"  # the last that llama-mtmd-cli logs before it opens the image


def draw(file: Path, size: tuple[int, int], seed: int) -> Path:
    generator, pen = random.Random(seed), ImageDraw.Draw(image := Image.new("RGB", size, "white"))
    for _ in range(12):
        x, y = map(generator.randrange, size)
        pen.circle((x, y), min(size) // 8, tuple(generator.randbytes(3)))
    image.save(file)
    return file


def theirs(arguments: argparse.Namespace, image: Path) -> float:
    command = (
        *(arguments.peer, "-m", arguments.model, "--mmproj", arguments.mmproj, "--image", image),
        *("-p", QUESTIONS[0], "-n", 1, "-c", CONTEXT, "-t", usable_cores(), "--temp", 0),
    )
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*map(str, command)], **pipes) as process:
        is_loaded = any(LOADED in line for line in process.stderr)
        started = time.perf_counter()
        (logs := threading.Thread(target=process.stderr.read)).start()
        while (letter := process.stdout.read(1)).isspace():
            pass
        seconds = time.perf_counter() - started
        process.stdout.read()
        logs.join()
    if process.returncode or not (is_loaded and letter):
        sys.exit(f"failed: {process.args}")
    return seconds


def ours(llm: LLM, image: Path, question: str) -> float:
    parts = [{"type": "image_url", "image_url": image.as_uri()}, {"type": "text", "text": question}]
    started = time.perf_counter()
    llm.chat([{"role": "user", "content": parts}], SamplingParams(max_tokens=1), use_tqdm=False)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("peer", "model", "mmproj"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--size", type=int, nargs=2, default=(1280, 720), help="width and height")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    options = {"mmproj": arguments.mmproj, "max_model_len": CONTEXT, "disk_cache_bytes": 0}
    with (
        tempfile.TemporaryDirectory() as folder,
        LLM(arguments.model, allowed_local_media_path=folder, **options) as llm,
    ):
        ours(llm, draw(Path(folder, "warm.png"), (1024, 64), -1), QUESTIONS[0])  # loads the tower
        rounds = []
        for seed in range(arguments.rounds):
            image = draw(Path(folder, f"{seed}.png"), tuple(arguments.size), seed)
            rounds.append((theirs(arguments, image), *(ours(llm, image, q) for q in QUESTIONS)))
    print_row("llama.cpp", "Warmline", "Times as fast", "Second question", is_header=True)
    peer, first, second = zip(*rounds, strict=True)
    print_row(*map(spread, (peer, first, [a / b for a, b, _ in rounds], second)))


if __name__ == "__main__":
    main()
