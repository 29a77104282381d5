"""Eight users chat over HTTP, with `warmline serve` at its defaults and with llama.cpp's server.

Each user sends the whole conversation again, as OpenAI's clients do, as soon as a reply has ended.
"""

import argparse
import asyncio
import tempfile
import time
from itertools import count, pairwise
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np

from models import MEDIUM
from peer_llamacpp import LlamaCpp
from report import print_row, spread
from server import server, stream
from texts import QUESTIONS
from warmline.system.machine import usable_cores
from warmline.weights.sources.locate import locate
from workspace import WORKSPACE

USERS, REPLY_TOKENS = 8, 64
SYSTEM = (
    "Ticket {}. You are the assistant of a public library. Answer in plain, friendly English, "
    "and keep to what you know. If a question is unclear, say what you assumed. Do not give legal "
    "or medical advice, and do not ask for personal details."
)
FOLLOW_UPS = (
    "Thanks. Could you give me one concrete example of that?",
    "I see. What would you tell someone who disagrees?",
)
# Each is tried once, and the fastest is kept.
PEER_SETTINGS = (
    ("-fa", "on"),
    ("-fa", "off"),
    ("-fa", "on", "--kv-unified"),
    ("-fa", "off", "--kv-unified"),
    ("-fa", "off", "--spec-type", "ngram-simple"),
)


class Figures(NamedTuple):
    tokens_a_second: float
    first_token_p50: float
    first_token_p99: float
    between_tokens_p50: float
    between_tokens_p99: float


def chat(url: httpx.URL, ticket: int) -> Figures:
    """The ticket starts the prompt, so that no round reuses an earlier one's work."""
    waits, gaps, tokens = [], [], []

    async def user(client: httpx.AsyncClient, index: int) -> None:
        messages = [{"role": "system", "content": SYSTEM.format(ticket)}]
        for text in (QUESTIONS[(ticket + index) % len(QUESTIONS)], *FOLLOW_UPS):
            messages.append({"role": "user", "content": text})
            body = {"messages": messages, "max_tokens": REPLY_TOKENS, "temperature": 0.7}
            times, chunks = await stream(client, body | {"seed": index})
            pieces = [
                (at, choice["delta"]["content"])
                for at, chunk in zip(times, chunks, strict=True)
                for choice in chunk["choices"]
                if choice["delta"].get("content")
            ]
            waits.append(pieces[0][0])
            gaps.extend(later - earlier for (earlier, _), (later, _) in pairwise(pieces))
            tokens.append(chunks[-1]["usage"]["completion_tokens"])
            messages.append({"role": "assistant", "content": "".join(p for _, p in pieces)})

    async def everyone() -> float:
        fresh = httpx.Limits(max_keepalive_connections=0)  # which llama.cpp closes unannounced
        async with httpx.AsyncClient(base_url=url, timeout=600, limits=fresh) as client:
            started = time.perf_counter()
            await asyncio.gather(*(user(client, index) for index in range(USERS)))
            return time.perf_counter() - started

    seconds = asyncio.run(everyone())
    return Figures(
        sum(tokens) / seconds, *np.percentile(waits, [50, 99]), *np.percentile(gaps, [50, 99])
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, tickets = parser.parse_args().rounds, count()
    peer = LlamaCpp(WORKSPACE, locate(MEDIUM).downloaded().path, Path(MEDIUM).name, usable_cores())
    context = ("-c", str(USERS * 512))

    def trial(flags: tuple[str, ...]) -> float:
        with peer.serving(USERS, flags=(*context, *flags)) as theirs:
            rate = chat(theirs.client.base_url, next(tickets)).tokens_a_second
        print(f"llama.cpp with {' '.join(flags)}: {rate:.1f} tokens a second", flush=True)
        return rate

    best = max(PEER_SETTINGS, key=trial)
    with (
        tempfile.TemporaryDirectory() as state,
        server(state) as (_, ours),
        peer.serving(USERS, flags=(*context, *best)) as theirs,
    ):
        urls = (ours.base_url, theirs.client.base_url)
        found = np.array([[chat(url, t) for url in urls] for t in range(100, 100 + rounds)])
    print_row("", *Figures._fields, is_header=True)
    for name, figures in zip(("Warmline", peer.name), np.median(found, axis=0), strict=True):
        print_row(name, *(f"{figure:.3f}" for figure in figures))
    print(f"\nRatio of tokens a second: {spread(found[:, 0, 0] / found[:, 1, 0])}")


if __name__ == "__main__":
    main()
