"""`kill -9` of a server whose users are all in mid-conversation, each with several models."""

import itertools
import random
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx

from assortment import CHAT_MODELS, USERS, VISION, signed, team_config
from checks import wait_until
from serving import serving_process
from vision import asked, picture

EMBED = {"model": "embedder", "input": ["Tides", "Why do they turn twice a day? " * 5]}


def call(http, user, path, body=None):
    reply = http.request("POST" if body else "GET", path, json=body, headers=signed(user))
    return reply.raise_for_status().json()


def take_turn(http, session, turn):
    user, model, id = session
    seed = len(USERS) * turn + USERS.index(user)
    pictures = [picture(seed, 24, 24)] if model in VISION else []
    body = {"model": model, "session_id": id, "messages": [asked(*pictures, f"Go on, {turn}.")]}
    body |= {"max_tokens": 8, "seed": seed, "logprobs": True, "truncation": "auto"}
    return call(http, user, "/v1/chat/completions", body)["choices"][0]


def stored_turns(http, session, acknowledged, known):
    """Their count. One more than was acknowledged may have been stored, but only whole."""
    messages = call(http, session[0], f"/v1/sessions/{session[2]}")["messages"]
    count = max(known, max(acknowledged, default=-1) + 1)
    assert len(messages) in (2 * count, 2 * count + 2)
    for turn, choice in acknowledged.items():
        assert messages[2 * turn + 1]["content"] == (choice["message"]["content"] or "")
    return len(messages) // 2


def test_kills_lose_no_users_turn_and_change_no_bit(tmp_path, pytestconfig):
    flags = ("--config", team_config(tmp_path), "--threads", "1", "--log-level", "error")
    rng, vectors = random.Random(0), []
    acknowledged = defaultdict(dict)  # by session, then turn
    known = {}  # how many turns each session had when a server last started

    def talk(http, session):
        with suppress(httpx.TransportError):
            for turn in itertools.count(known[session]):
                acknowledged[session][turn] = take_turn(http, session, turn)

    def embed(http):
        with suppress(httpx.TransportError):
            while True:
                vectors.append(call(http, USERS[-1], "/v1/embeddings", EMBED)["data"])

    for kill in range(pytestconfig.getoption("kills")):
        # Users give their sessions the same ids.
        sessions = [(u, model, f"{model}{kill // 4}") for u in USERS[:2] for model in CHAT_MODELS]
        with (
            ThreadPoolExecutor(len(sessions) + 1) as pool,
            httpx.Client(timeout=60, trust_env=False) as http,
            serving_process(*flags) as (server, http.base_url),
        ):
            for session in sessions:
                if session not in known:
                    call(http, session[0], "/v1/sessions", {"id": session[2]})
                known[session] = stored_turns(
                    http, session, acknowledged[session], known.get(session, 0)
                )
            jobs = [pool.submit(embed, http), *(pool.submit(talk, http, s) for s in sessions)]
            if kill % 4 != 1:  # which comes while models are loading
                wait_until(lambda: all(known[s] in acknowledged[s] for s in sessions))  # noqa: B023
            time.sleep(rng.uniform(0, 0.3))
            server.kill()
            for job in jobs:
                job.result()

    with httpx.Client(timeout=60, trust_env=False) as http:
        with serving_process(*flags) as (_, http.base_url):
            for session, turns in acknowledged.items():
                count = stored_turns(http, session, turns, known[session])
                turns[count] = take_turn(http, session, count)
        cold = ("--state-dir", tmp_path / "cold", "--no-enable-prefix-caching")
        with serving_process(*flags, *cold) as (_, http.base_url):
            for session, turns in acknowledged.items():
                call(http, session[0], "/v1/sessions", {"id": session[2]})
                alone = [take_turn(http, session, turn) for turn in range(max(turns) + 1)]
                assert turns == {turn: alone[turn] for turn in turns}
            assert vectors == [call(http, USERS[0], "/v1/embeddings", EMBED)["data"]] * len(vectors)
    assert vectors
    print(f"{sum(map(len, acknowledged.values()))} turns and {len(vectors)} embeddings")
