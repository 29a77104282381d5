"""Measures `warmline serve` on the 360M model: restarts, streaming, pauses, schemas and memory."""

import asyncio
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import httpx
import psutil

from models import MEDIUM
from report import print_row, spread
from warmline import LLM, SamplingParams
from warmline.inputs.calibration_text import DOCUMENT

ROUNDS = 5
CHAT = "/v1/chat/completions"
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": PERSON, "minItems": 50}  # never closed within the cap


@contextmanager
def server(state: str) -> Iterator[tuple[psutil.Process, httpx.Client]]:
    """Ends with kill -9."""
    command = (sys.executable, "-m", "warmline", "serve", MEDIUM, "--dtype", "int8")
    flags = ("--port", "0", "--state-dir", state)
    with psutil.Popen([*command, *flags], stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search("http.*", line)))
            with httpx.Client(base_url=url, timeout=600) as client:
                client.get("/health")
                yield process, client
        finally:
            process.kill()


def asking(text: str, max_tokens: int, **fields: object) -> dict:
    messages = [{"role": "user", "content": text}]
    return {"messages": messages, "max_tokens": max_tokens, "seed": 0, "ignore_eos": True} | fields


def long_text(client: httpx.Client, seed: int, tokens: int = 4000) -> str:
    words = random.Random(seed).choices(re.findall("[a-z]+", DOCUMENT), k=tokens)
    ids = client.post("/tokenize", json={"prompt": " ".join(words)}).json()["tokens"]
    return client.post("/detokenize", json={"tokens": ids[:tokens]}).json()["prompt"]


async def stream(client: httpx.AsyncClient, body: dict) -> tuple[list[float], list[dict]]:
    """When each chunk came, in seconds from the request, and the chunks."""
    started, times, chunks = time.perf_counter(), [], []
    usage = {"continuous_usage_stats": True, "include_usage": True}
    body = body | {"stream": True, "stream_options": usage}
    async with client.stream("POST", CHAT, json=body) as response:
        response.raise_for_status()
        async for line in response.aiter_lines():
            if line.startswith("data: {"):
                times.append(time.perf_counter() - started)
                chunks.append(json.loads(line.removeprefix("data: ")))
    return times, chunks


def stream_all(client: httpx.Client, bodies: list[dict], gap: float = 0) -> list[tuple]:
    async def gather() -> list[tuple]:
        async with httpx.AsyncClient(base_url=client.base_url, timeout=600, verify=False) as shared:
            tasks = []
            for body in bodies:
                tasks.append(asyncio.create_task(stream(shared, body)))
                await asyncio.sleep(gap)
            return await asyncio.gather(*tasks)

    return asyncio.run(gather())


def restart(state: str, seed: int) -> tuple[float, float, int]:
    """The first token's time after a restart and when cold, and old tokens computed again."""
    with server(state) as (_, client):
        id = client.post("/v1/sessions").json()["id"]
        first = client.post(CHAT, json=asking(long_text(client, seed), 8, session_id=id)).json()
        time.sleep(1)
    with server(state) as (_, client):
        fork = client.post(f"/v1/sessions/{id}/fork").json()["id"]
        turn = asking("Thanks. Now sum it up.", 8, logprobs=True)
        ((warm_times, warm),) = stream_all(client, [turn | {"session_id": id}])
        ((cold_times, cold),) = stream_all(client, [turn | {"session_id": fork, "cache_salt": id}])
    scores = [
        [s for c in chunks[:-1] for s in c["choices"][0]["logprobs"]["content"]]
        for chunks in (warm, cold)
    ]
    assert scores[0] == scores[1], "the bits differ"
    cached = warm[0]["usage"]["prompt_tokens_details"]["cached_tokens"]
    return warm_times[0], cold_times[0], first["usage"]["total_tokens"] - cached


def http_share(client: httpx.Client, llm: LLM, round: int) -> float:
    bodies = [asking(f"Tell story {round}, part {index}.", 96) for index in range(16)]
    over_http = max(times[-1] for times, _ in stream_all(client, bodies))
    params, started = SamplingParams(max_tokens=96, seed=0, ignore_eos=True), time.perf_counter()
    llm.chat([body["messages"] for body in bodies], params, use_tqdm=False)
    return (time.perf_counter() - started) / over_http


def longest_pause(client: httpx.Client, seed: int) -> float:
    bodies = [asking("Tell a long story.", 200), asking(long_text(client, seed), 1)]
    (times, _), (reading, _) = stream_all(client, bodies, gap=0.5)
    assert times[-1] > reading[-1], "the stream ended before the prompt was read"
    return max(later - earlier for earlier, later in pairwise(times))


def schema_share(client: httpx.Client, streams: int, round: int) -> float:
    def rate(**fields: object) -> float:
        bodies = [
            asking(f"List people, as JSON: {round}.{i}", 96, **fields) for i in range(streams)
        ]
        results = stream_all(client, [body | {"cache_salt": str(fields)} for body in bodies])
        tokens = sum(chunks[-1]["usage"]["completion_tokens"] for _, chunks in results)
        return tokens / max(times[-1] for times, _ in results)

    return rate(structured_outputs={"json": SCHEMA}) / rate()


def session_growth(state: str) -> float:
    """Megabytes more with 1,000 sessions of 8 KB than with 10, each listed and read."""
    resident = []
    for ids in (range(10), range(10, 1000)):
        with server(state) as (_, client):
            for id in ids:
                messages = [{"role": "user", "content": f"{id} {DOCUMENT * 9}"[:8000]}]
                client.post("/v1/sessions", json={"messages": messages}).raise_for_status()
        with server(state) as (process, client):
            for session in client.get("/v1/sessions").json()["data"]:
                client.get(f"/v1/sessions/{session['id']}")
            resident.append(process.memory_info().rss / 1e6)
    return resident[1] - resident[0]


def main() -> None:
    print_row("Measure", "Median (range)", is_header=True)
    with tempfile.TemporaryDirectory() as state:
        print_row("Resident MB, 1,000 sessions less 10", f"{session_growth(state):.1f}")
        warm, cold, again = zip(*(restart(state, seed) for seed in range(3)), strict=True)
        print_row("Seconds to a first token, after kill -9", spread(warm))
        print_row("The same, cold", spread(cold))
        print_row("Times sooner", spread((c / w for c, w in zip(cold, warm, strict=True)), 0))
        print_row("Old tokens computed again", spread(again, 0))
        with server(state) as (_, client):
            with LLM(MEDIUM, dtype="int8", state_dir=state, disk_cache_bytes=0) as llm:
                shares = [http_share(client, llm, round) for round in range(ROUNDS)]
            print_row("HTTP over Python, 16 streams", spread(shares))
            pauses = [longest_pause(client, seed) for seed in range(10, 13)]
            print_row("Longest pause beside a 4,000-token prompt, seconds", spread(pauses))
            for streams in (1, 16):
                shares = [schema_share(client, streams, round) for round in range(ROUNDS)]
                print_row(f"With a JSON schema over without, streams: {streams}", spread(shares))


if __name__ == "__main__":
    main()
