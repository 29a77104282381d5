"""What a second model costs, and what the disk cache saves when a model comes back.

    python benchmarks/several_models.py [--chat MODEL] [--embedder MODEL] [--only idle|return]

One server, whose state changes between the two sides of each round. The model's files and the
cached blocks are in the page cache.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

import httpx

from report import print_row, spread
from warmline.inputs.calibration_text import DOCUMENT

CONVERSATION_TOKENS, DECODED_TOKENS = 4000, 64


@contextmanager
def serving(*models: str) -> Iterator[httpx.Client]:
    with tempfile.TemporaryDirectory() as state:
        flags = ("--port", "0", "--state-dir", state, "--speculative-model", "none")
        command = (sys.executable, "-m", "warmline", "serve", *models, *flags)
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                url = next(line for line in server.stderr if "Serving" in line).split()[-1]
                with httpx.Client(base_url=url, timeout=None, trust_env=False) as http:
                    yield http
            finally:
                server.terminate()


def timed(http: httpx.Client, path: str, **body: object) -> tuple[float, dict]:
    started = time.perf_counter()
    reply = http.post(path, json=body).raise_for_status().json()
    return time.perf_counter() - started, reply


def unload(http: httpx.Client, model: str) -> None:
    timed(http, "/api/generate", model=model, keep_alive=0)
    time.sleep(2)  # for its blocks to be written, and its memory freed


def idle_embedder(http: httpx.Client, chat: str, embedder: str, rounds: int) -> None:
    def seconds() -> float:
        body = {"prompt": "Once upon a time", "max_tokens": DECODED_TOKENS, "temperature": 0}
        return timed(http, "/v1/completions", model=chat, ignore_eos=True, **body)[0]

    seconds()
    pairs = []
    for _ in range(rounds):
        unload(http, embedder)
        alone = seconds()
        timed(http, "/v1/embeddings", model=embedder, input="Hello")
        time.sleep(2)  # as long as on the other side
        pairs.append((alone, seconds()))
    print_row("Alone, tokens/s", "Speed beside an idle embedder, over it", is_header=True)
    print_row(
        spread(DECODED_TOKENS / alone for alone, _ in pairs),
        spread(alone / beside for alone, beside in pairs),
    )


def coming_back(http: httpx.Client, chat: str, rounds: int) -> None:
    def turn(messages: list[dict]) -> tuple[float, dict]:
        body = {"model": chat, "messages": messages, "max_tokens": 1}
        seconds, reply = timed(http, "/v1/chat/completions", **body)
        return seconds, reply["usage"]

    pairs = []
    for seed in range(rounds):
        words = random.Random(seed).choices(DOCUMENT.split(), k=CONVERSATION_TOKENS)
        tokens = timed(http, "/tokenize", model=chat, prompt=" ".join(words))[1]["tokens"]
        text = timed(http, "/detokenize", model=chat, tokens=tokens[:CONVERSATION_TOKENS])[1]
        asked = [{"role": "user", "content": text["prompt"]}]
        reading, _ = turn(asked)  # on a model that is already loaded
        unload(http, chat)
        more = [{"role": "assistant", "content": "I see."}, {"role": "user", "content": "And?"}]
        back, usage = turn(asked + more)
        assert usage["prompt_tokens_details"]["cached_tokens"] > CONVERSATION_TOKENS - 32
        pairs.append((reading, back))
    print_row("Reading it again, s", "Loading and going on, s", "Times sooner", is_header=True)
    print_row(*map(spread, zip(*pairs, strict=True)), spread(slow / fast for slow, fast in pairs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chat", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--only", choices=("idle", "return"))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with serving(arguments.chat, arguments.embedder) as http:
        if arguments.only != "return":
            idle_embedder(http, arguments.chat, arguments.embedder, arguments.rounds)
        if arguments.only != "idle":
            coming_back(http, arguments.chat, arguments.rounds)


if __name__ == "__main__":
    main()
