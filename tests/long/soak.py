"""Offers a server of its own twice what it can take, with slow readers and dropped connections.

Three users ask five models (GGUFs, mixtures, a vision model and an embedder), and hold sessions.
Fails unless every request ends in the answer that it gets alone, or a 429; /health always answers
within a second; and resident memory grows by under 2% after the first ten minutes.
Other flags go to `warmline serve`.
"""

import argparse
import asyncio
import gc
import json
import os
import random
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

from soak_questions import STAYING, converse, random_conversation, random_question, read_answer

from assortment import USERS, signed, team_config
from vision import asked, picture
from warmline.engine.encoder import CACHE_BYTES

PERIOD_SECONDS, MOST_GROWTH, HEALTH_SECONDS = 600, 0.02, 1
WAVE_SECONDS = 30
REPLY_SECONDS = 180  # after which a request counts as lost
QUESTIONS, PLACES = 16, 32  # of each model, and in the server
# Small, so that the caches are full long before memory is measured.
BOUNDS = ("--kv-cache-memory-bytes", "4000000", "--disk-cache-bytes", "64000000")
ALONE = ("--max-num-seqs", "1", "--no-enable-prefix-caching", "--speculative-model", "none")
MANNERS = {"plain": 14, "slow": 3, "hang-up": 1, "reset": 1, "half-sent": 1}
SOCKET_OPTIONS = {
    "slow": [(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)],
    "reset": [(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))],
}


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


async def answer_alone(url, rng):
    """Questions with their answers, and sessions' turns with theirs."""
    models = [*STAYING, "embedder"] * QUESTIONS + ["hybrid"]
    questions, conversations = [], []
    async with httpx.AsyncClient(base_url=url, timeout=REPLY_SECONDS, trust_env=False) as client:
        for question in (random_question(rng, model) for model in models):
            reply = await client.post(question.path, json=question.body, headers=signed(USERS[0]))
            answer = read_answer(reply.raise_for_status().text)
            assert answer
            questions.append(question._replace(answer=answer))
        for turns in (random_conversation(rng, model) for model in [*STAYING * 3, "hybrid"]):
            conversations.append((turns, await converse(client, USERS[0], turns)))
    return questions, conversations


async def fill_image_cache(client):
    """Its size is fixed, and the load's small pictures would take most of an hour to fill it."""
    message = asked(*(picture(seed, 48, 48) for seed in range(20)))
    size = 20 * 36 * 3 * 72 * 4  # each picture is 36 tokens of three float32 embeddings
    for salt in range(CACHE_BYTES // size + 1):
        body = {"model": "vision", "messages": [message], "max_tokens": 1, "cache_salt": str(salt)}
        (await client.post("/v1/chat/completions", json=body)).raise_for_status()


class Load:
    def __init__(self, clients, questions, conversations, rng):
        self._clients, self._questions, self._rng = clients, questions, rng
        self._conversations = conversations
        self.counts, self.right, self.faults = Counter(), Counter(), []

    async def capacity(self, seconds):
        """Requests a second, with a queue that is never empty and never overflows."""
        started = time.monotonic()

        async def keep_asking():
            while time.monotonic() < started + seconds:
                await self._ask("plain")

        await asyncio.gather(*(keep_asking() for _ in range(PLACES - 4)))
        rate = self.counts["right"] / (time.monotonic() - started)
        self.counts.clear()
        self.right.clear()
        return rate

    async def offer(self, capacity, seconds, overloaded):
        """Arrivals do not wait for answers. Each wave starts with its share of overload."""
        due = began = time.monotonic()
        end = began + seconds
        async with asyncio.TaskGroup() as tasks:
            for user in USERS:
                tasks.create_task(self._hold_sessions(user, end))
            while max(due, time.monotonic()) < end:
                await asyncio.sleep(due - time.monotonic())
                (manner,) = self._rng.choices(list(MANNERS), list(MANNERS.values()))
                tasks.create_task(self._ask(manner))
                is_high = (due - began) / WAVE_SECONDS % 1 < overloaded
                due += self._rng.expovariate(capacity * (2 if is_high else 0.1))

    async def _hold_sessions(self, user, end):
        while time.monotonic() < end:
            turns, expected = self._rng.choice(self._conversations)
            try:
                async with asyncio.timeout(REPLY_SECONDS):
                    if await converse(self._clients["plain"], user, turns) != expected:
                        raise ValueError("it differs from the same session alone")
                self.right["session turns"] += len(turns)
            except (TimeoutError, httpx.HTTPError, ValueError, LookupError) as error:
                self.faults.append(f"{user}'s session with {turns[0]['model']}: {error!r}")
            await asyncio.sleep(self._rng.uniform(0, 6))

    async def _ask(self, manner):
        question = self._rng.choice(self._questions)
        model, is_patient = question.body["model"], manner in ("plain", "slow")
        try:
            async with asyncio.timeout(REPLY_SECONDS if is_patient else self._rng.uniform(0, 1)):
                status, reply = await self._exchange(question, manner)
            if status != 429 and read_answer(reply) != question.answer:
                raise ValueError(f"{status}, {reply[:300]}")
            outcome = "right" if status == 200 else str(status)
        except (TimeoutError, httpx.HTTPError, ValueError, LookupError) as error:
            outcome = "dropped" if isinstance(error, TimeoutError) and not is_patient else "wrong"
            if outcome == "wrong":
                self.faults.append(f"a {manner} request to {model}, {question.path}: {error!r}")
        self.counts.update(["requests", outcome])
        self.right[model] += outcome == "right"
        self.counts["right though read slowly"] += (manner, outcome) == ("slow", "right")

    async def _exchange(self, question, manner):
        rng, reply = self._rng, bytearray()
        # A salt makes it a miss, so that the caches keep turning over.
        salt = rng.choice([None, rng.randbytes(4).hex()])
        delivery = {"stream": rng.random() < 0.6, "cache_salt": salt}
        body = json.dumps(question.body | ({} if "pooled" in question.answer else delivery))

        async def half():
            yield body[:20].encode()
            await asyncio.Event().wait()

        content = half() if manner == "half-sent" else body
        client, key = self._clients[manner], signed(rng.choice(USERS))
        async with client.stream("POST", question.path, content=content, headers=key) as response:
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
        self.health_seconds, self.resident = [], defaultdict(list)  # the latter by period

    def run(self):
        began, limits = time.monotonic(), httpx.Limits(max_keepalive_connections=0)
        with httpx.Client(limits=limits, timeout=30, trust_env=False) as client:
            while not self.ended.wait(0.2):
                now = time.monotonic()
                try:
                    client.get(f"{self._url}/health").raise_for_status()
                except httpx.HTTPError as error:
                    self.faults.append(f"/health: {error!r}")
                self.health_seconds.append(time.monotonic() - now)
                with suppress(psutil.NoSuchProcess):
                    family = [self._server, *self._server.children(recursive=True)]
                    size = sum(process.memory_info().rss for process in family)
                    self.resident[int((now - began) / PERIOD_SECONDS)].append(size / 1e6)

    def report(self):
        slowest, late = (
            max(self.health_seconds),
            sum(s > HEALTH_SECONDS for s in self.health_seconds),
        )
        print(f"/health: {len(self.health_seconds):,} calls, the slowest {slowest:.3f} s")
        if late:
            self.faults.append(f"/health was too slow {late} times")
        for period, sizes in self.resident.items():
            figures = f"median {statistics.median(sizes):.1f} MB, most {max(sizes):.1f} MB"
            print(f"resident memory from minute {period * PERIOD_SECONDS // 60}: {figures}")
        settled, *later = map(max, self.resident.values())
        if later:
            print(f"growth after the first period: {(growth := max(later) / settled - 1):+.2%}")
            if growth >= MOST_GROWTH:
                self.faults.append("memory grew")


async def soak(url, pid, alone, rng, seconds, overloaded):
    """Returns what went wrong."""
    async with AsyncExitStack() as stack:
        clients = {}
        for manner in MANNERS:
            transport = httpx.AsyncHTTPTransport(
                socket_options=SOCKET_OPTIONS.get(manner), limits=httpx.Limits(), trust_env=False
            )
            client = httpx.AsyncClient(
                base_url=url, headers=signed(USERS[0]), timeout=None, transport=transport
            )
            clients[manner] = await stack.enter_async_context(client)
        await fill_image_cache(clients["plain"])
        load = Load(clients, *alone, rng)
        capacity = await load.capacity(min(30, seconds / 4))
        print(f"the server takes {capacity:.1f} requests a second; offering twice that", flush=True)
        watch = Watch(url, pid)
        watch.start()
        await load.offer(capacity, seconds, overloaded)
        watch.ended.set()
        watch.join()
        await asyncio.sleep(1)  # for the last hang-up to be noticed
        metrics = (await clients["plain"].get("/metrics")).text.splitlines()

    print(", ".join(f"{count:,} {name}" for name, count in load.counts.most_common()))
    print("right:", ", ".join(f"{count:,} {name}" for name, count in load.right.most_common()))
    print(*(line for line in metrics if line.startswith("warmline:model_loads ")))
    watch.report()
    gauges = ("vllm:num_requests_", "vllm:kv_cache_usage")
    left = [line for line in metrics if line.startswith(gauges) and float(line.split()[-1])]
    unfilled = [] if load.counts["429"] else ["the queue never filled, so this was no overload"]
    return [*load.faults, *watch.faults, *(f"left over: {line}" for line in left), *unfilled]


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument(
        "--overloaded", type=float, default=1, help="the share of the time; the rest is a trickle"
    )
    parser.add_argument("--seed", type=int, default=0)
    given, flags = parser.parse_known_args()
    rng, seconds = random.Random(given.seed), 60 * given.minutes
    with tempfile.TemporaryDirectory() as name:
        files = Path(name)
        common, log = ["--config", team_config(files), *BOUNDS, *flags], files / "log"
        gc.freeze()  # or collections would walk all of torch, and delay the calls to /health
        with serving([*common, *ALONE], log) as (_, url):
            alone = asyncio.run(answer_alone(url, rng))
        with serving([*common, "--max-requests", str(PLACES)], log) as (server, url):
            faults = asyncio.run(soak(url, server.pid, alone, rng, seconds, given.overloaded))
        if server.returncode or "Traceback" in log.read_text():
            faults.append(f"the server ended with {server.returncode}:\n{log.read_text()[-4000:]}")
    gc.unfreeze()  # or native modules report their objects as leaked
    print(*faults[:20], f"{len(faults)} faults", sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
