"""Offers a server of its own twice what it can take, with slow readers and dropped connections.

Fails unless every request ends in the right answer, a 429 or a 503; /health always answers within
a second; and resident memory grows by under 2% after the first five minutes.
Other flags go to `warmline serve`.
"""

import argparse
import asyncio
import json
import os
import random
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import AsyncExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil
import tokenizers

from warmline.inputs.calibration_text import DOCUMENT

SETTLING_SECONDS, MOST_GROWTH, HEALTH_SECONDS = 300, 0.02, 1
REPLY_SECONDS = 180  # after which a request counts as lost
QUESTIONS, PLACES = 40, 32
# Small, so that the caches are full long before memory is measured.
BOUNDS = ("--kv-cache-memory-bytes", "16000000", "--disk-cache-bytes", "64000000")
ALONE = ("--max-num-seqs", "1", "--speculative-model", "none", "--disk-cache-bytes", "0")
MANNERS = {"plain": 14, "slow": 3, "hang-up": 1, "reset": 1, "half-sent": 1}
SOCKET_OPTIONS = {
    "slow": [(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)],
    "reset": [(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))],
}


def save_model(folder):
    """For dummy weights: large enough that the engine, not this client, is the bottleneck."""
    config = {
        "model_type": "llama",
        "vocab_size": 1000,
        "hidden_size": 512,
        "intermediate_size": 2048,
        "num_hidden_layers": 6,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
    }
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([DOCUMENT], 1000, 1, False, ["<|end|>"])
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    settings = {"eos_token": "<|end|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@contextmanager
def serving(arguments, log):
    command = (sys.executable, "-m", "warmline", "serve", *arguments, "--port", "0")
    environment = {name: v for name, v in os.environ.items() if name != "WARMLINE_API_KEY"}
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors, env=environment) as run:
        try:
            while not (said := log.read_text().partition("Serving ")[2]).endswith("\n"):
                if run.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            yield run, said.splitlines()[0].split()[-1]
        finally:
            run.terminate()
            with suppress(subprocess.TimeoutExpired):
                run.wait(60)
            run.kill()


class Question(NamedTuple):
    path: str
    body: dict
    answer: object = None


def random_question(rng):
    start = rng.choice([0, 0, rng.randrange(1000)])
    text, most = DOCUMENT[start : start + rng.randrange(20, 300)], rng.randrange(8, 64)
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": most}
    seeded = {"seed": rng.randrange(1000), "temperature": 1}
    words = {"structured_outputs": {"regex": "[a-z ]{40}"}}
    response = {"input": text, "max_output_tokens": most, "store": False}
    return rng.choice(
        [
            Question(
                "/v1/completions", seeded | {"prompt": text, "max_tokens": most, "logprobs": 20}
            ),
            Question("/v1/chat/completions", chat | seeded | {"n": 2, "logprobs": True}),
            Question("/v1/chat/completions", chat | seeded | words),
            Question("/v1/messages", chat | {"temperature": 0}),
            Question("/v1/responses", response | {"temperature": 0}),
        ]
    )


def read_answer(reply):
    """The text, log probabilities and ending of each choice, streamed or not, by any route."""
    lines = [line[6:] for line in reply.split("\n") if line.startswith("data: {")]
    said = {}

    def add(key, items):
        said.setdefault(key, []).extend(items)

    for event in map(json.loads, lines or [reply]):
        if event.get("error"):
            raise ValueError(event["error"])
        for choice in event.get("choices", ()):
            index, scores = choice["index"], choice.get("logprobs") or {}
            message = choice.get("message") or choice.get("delta") or {}
            add((index, "text"), choice.get("text") or message.get("content") or "")
            add((index, "scores"), scores.get("top_logprobs") or scores.get("content") or ())
            add((index, "end"), filter(None, [choice["finish_reason"]]))
        if event.get("type") in ("message", "content_block_delta", "message_delta"):
            for part in event.get("content", [event.get("delta")]):
                add("text", part.get("text", ""))
            add("end", filter(None, [event.get("delta", event).get("stop_reason")]))
        if (response := event.get("response", event)).get("status") in ("completed", "incomplete"):
            add("text", (part["text"] for item in response["output"] for part in item["content"]))
            add("end", [response["status"]])
    return {key: items for key, items in said.items() if items}


def answer_alone(url, questions):
    with httpx.Client(base_url=url, timeout=REPLY_SECONDS, trust_env=False) as client:
        replies = [client.post(q.path, json=q.body).raise_for_status().text for q in questions]
    return [q._replace(answer=read_answer(r)) for q, r in zip(questions, replies, strict=True)]


class Load:
    def __init__(self, clients, questions, rng):
        self._clients, self._questions, self._rng = clients, questions, rng
        self.counts, self.faults = Counter(), []

    async def capacity(self, seconds):
        """Requests a second, with a queue that is never empty and never overflows."""
        started = time.monotonic()

        async def keep_asking():
            while time.monotonic() < started + seconds:
                await self._ask("plain")

        await asyncio.gather(*(keep_asking() for _ in range(PLACES - 4)))
        rate = self.counts["right"] / (time.monotonic() - started)
        self.counts.clear()
        return rate

    async def offer(self, rate, seconds):
        """Arrivals do not wait for answers."""
        due = time.monotonic()
        end = due + seconds
        async with asyncio.TaskGroup() as tasks:
            while (due := due + self._rng.expovariate(rate)) < end:
                await asyncio.sleep(due - time.monotonic())
                (manner,) = self._rng.choices(list(MANNERS), list(MANNERS.values()))
                tasks.create_task(self._ask(manner))

    async def _ask(self, manner):
        question = self._rng.choice(self._questions)
        is_patient = manner in ("plain", "slow")
        try:
            async with asyncio.timeout(REPLY_SECONDS if is_patient else self._rng.uniform(0, 1)):
                status, reply = await self._exchange(question, manner)
            if status not in (429, 503) and read_answer(reply) != question.answer:
                raise ValueError(f"{status}, {reply[:300]}")
            outcome = "right" if status == 200 else str(status)
        except (TimeoutError, httpx.HTTPError, ValueError, LookupError) as error:
            outcome = "dropped" if isinstance(error, TimeoutError) and not is_patient else "wrong"
            if outcome == "wrong":
                self.faults.append(f"a {manner} request to {question.path}: {error!r}")
        self.counts.update(["requests", outcome])
        self.counts["right though read slowly"] += (manner, outcome) == ("slow", "right")

    async def _exchange(self, question, manner):
        rng, reply = self._rng, bytearray()
        # A salt makes it a miss, so that the caches keep turning over.
        salt = rng.choice([None, rng.randbytes(4).hex()])
        body = json.dumps(question.body | {"stream": rng.random() < 0.6, "cache_salt": salt})

        async def half():
            yield body[:20].encode()
            await asyncio.Event().wait()

        content = half() if manner == "half-sent" else body
        async with self._clients[manner].stream("POST", question.path, content=content) as response:
            async for piece in response.aiter_bytes(1024 if manner == "slow" else None):
                reply += piece
                if manner == "slow":
                    await asyncio.sleep(rng.uniform(0, 0.2))
        return response.status_code, reply.decode()


class Watch(threading.Thread):
    """Off the event loop, so that the load does not delay it."""

    def __init__(self, url, pid):
        super().__init__(daemon=True)
        self._url, self._server = url, psutil.Process(pid)
        self.ended, self.faults = threading.Event(), []
        self.health_seconds, self.resident = [], []  # the latter as (seconds in, bytes)

    def run(self):
        began, limits = time.monotonic(), httpx.Limits(max_keepalive_connections=0)
        with httpx.Client(limits=limits, timeout=30, trust_env=False) as client:
            while not self.ended.wait(0.2):
                asked = time.monotonic()
                try:
                    client.get(f"{self._url}/health").raise_for_status()
                except httpx.HTTPError as error:
                    self.faults.append(f"/health: {error!r}")
                self.health_seconds.append(time.monotonic() - asked)
                with suppress(psutil.NoSuchProcess):
                    family = [self._server, *self._server.children(recursive=True)]
                    self.resident.append((asked - began, sum(p.memory_info().rss for p in family)))

    def report(self):
        slowest = max(self.health_seconds)
        print(f"/health: {len(self.health_seconds):,} calls, the slowest {slowest:.3f} s")
        if slowest > HEALTH_SECONDS:
            self.faults.append("/health was too slow")
        settled = max(size for seconds, size in self.resident if seconds <= SETTLING_SECONDS)
        print(f"resident memory: at most {settled / 1e6:.1f} MB in the first five minutes")
        if later := [size for seconds, size in self.resident if seconds > SETTLING_SECONDS]:
            growth = max(later) / settled - 1
            print(f"  and at most {max(later) / 1e6:.1f} MB afterwards: {growth:+.2%}")
            if growth >= MOST_GROWTH:
                self.faults.append("memory grew")


async def soak(url, pid, questions, rng, seconds):
    """Returns what went wrong."""
    async with AsyncExitStack() as stack:
        clients = {}
        for manner in MANNERS:
            transport = httpx.AsyncHTTPTransport(
                socket_options=SOCKET_OPTIONS.get(manner), limits=httpx.Limits(), trust_env=False
            )
            client = httpx.AsyncClient(base_url=url, timeout=None, transport=transport)
            clients[manner] = await stack.enter_async_context(client)
        load = Load(clients, questions, rng)
        capacity = await load.capacity(min(30, seconds / 4))
        print(f"the server takes {capacity:.1f} requests a second; offering twice that", flush=True)
        watch = Watch(url, pid)
        watch.start()
        await load.offer(2 * capacity, seconds)
        watch.ended.set()
        watch.join()
        await asyncio.sleep(1)  # for the last hang-up to be noticed
        metrics = (await clients["plain"].get("/metrics")).text.splitlines()

    print(", ".join(f"{count:,} {name}" for name, count in load.counts.most_common()))
    watch.report()
    gauges = ("vllm:num_requests_", "vllm:kv_cache_usage")
    left = [line for line in metrics if line.startswith(gauges) and float(line.split()[-1])]
    unfilled = [] if load.counts["429"] else ["the queue never filled, so this was no overload"]
    return [*load.faults, *watch.faults, *(f"left over: {line}" for line in left), *unfilled]


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--model", help="a folder or hub id; by default, a small random one")
    parser.add_argument("--seed", type=int, default=0)
    given, flags = parser.parse_known_args()
    rng = random.Random(given.seed)
    with tempfile.TemporaryDirectory() as name:
        files = Path(name)
        model = [given.model or save_model(files / "model")]
        model += [] if given.model else ["--load-format", "dummy"]
        common, log = [*model, "--state-dir", files, *BOUNDS, *flags], files / "log"
        with serving([*common, *ALONE], log) as (_, url):
            questions = answer_alone(url, [random_question(rng) for _ in range(QUESTIONS)])
        with serving([*common, "--max-requests", str(PLACES)], log) as (server, url):
            faults = asyncio.run(soak(url, server.pid, questions, rng, 60 * given.minutes))
        if server.returncode or "Traceback" in log.read_text():
            faults.append(f"the server ended with {server.returncode}:\n{log.read_text()[-4000:]}")
    print(*faults[:20], f"{len(faults)} faults", sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
