"""No route shows one user anything of another's."""

import asyncio
import logging

import httpx
import pytest

from checks import wait_until
from serving import MODEL, serving_config
from warmline.runtime.options import Options
from warmline.server import background
from warmline.server.catalog import ServedModel
from warmline.server.guard import Access
from warmline.server.served import Served
from warmline.server.service import ServiceConfig
from warmline.server.users import User, users_of_keys

USERS = {"a": User("ada", is_admin=True), "b": User("bob")} | users_of_keys(["first", "second"])
ASKED = [{"role": "user", "content": "Hi"}]


def config(llama, state, **settings):
    options = Options(state_dir=state, threads=1)
    return ServiceConfig([ServedModel(str(llama), [MODEL], options)], options, state, **settings)


@pytest.fixture(scope="module")
def server(llama, tmp_path_factory):
    settings = config(llama, tmp_path_factory.mktemp("state"), enable_model_admin=True)
    with serving_config(settings, Access(USERS, metrics_key="scrape")) as server:
        yield server


def send(server, key, route, **body):
    method, path = route.split()
    headers = {"authorization": f"Bearer {key}"}
    return server.http.request(method, path, json=body or None, headers=headers)


def test_sessions(server):
    send(server, "a", "POST /v1/sessions", id="s", system="A secret.").raise_for_status()
    before = send(server, "a", "GET /v1/sessions/s").json()
    for key in ("b", "first"):
        for route, body in {
            "GET /v1/sessions/s": {},
            "PATCH /v1/sessions/s": {"title": "Mine"},
            "POST /v1/sessions/s/fork": {},
            "POST /v1/sessions/s/rewind": {"turns": 0},
            "DELETE /v1/sessions/s": {},
            "POST /v1/chat/completions": {"session_id": "s", "messages": ASKED},
        }.items():
            assert send(server, key, route, **body).status_code == 404, route
        for path in ("/v1/sessions", "/v1/sessions?q=secret"):
            assert send(server, key, f"GET {path}").json()["data"] == []

    # The same id is another session, and an import can't say whose it is.
    send(server, "b", "POST /v1/sessions", id="s", messages=ASKED, user="ada").raise_for_status()
    turn = {"session_id": "s", "messages": ASKED, "max_tokens": 2, "model": MODEL}
    send(server, "b", "POST /v1/chat/completions", **turn).raise_for_status()
    assert len(send(server, "b", "POST /v1/sessions/s/fork", id="t").json()["messages"]) == 3
    assert send(server, "a", "GET /v1/sessions/t").status_code == 404
    send(server, "b", "DELETE /v1/sessions/s").raise_for_status()
    assert send(server, "a", "GET /v1/sessions/s").json() == before


def test_responses(server):
    body = {"input": "A secret.", "max_output_tokens": 8, "background": True, "stream": True}
    assert "response.created" in send(server, "a", "POST /v1/responses", **body).text
    (listed,) = send(server, "a", "GET /v1/responses").json()["data"]
    id = listed["id"]
    item = send(server, "a", f"GET /v1/responses/{id}").json()["output"][0]["id"]
    referring = ({"previous_response_id": id}, {"input": [{"type": "item_reference", "id": item}]})
    for route, body in [
        *((f"GET /v1/responses/{id}{end}", {}) for end in ("", "?stream=true", "/input_items")),
        (f"POST /v1/responses/{id}/cancel", {}),
        *(
            (f"POST /v1/responses{end}", {"input": "Go on.", "max_output_tokens": 1} | fields)
            for end in ("", "/input_tokens", "/compact")
            for fields in referring
        ),
    ]:
        assert send(server, "b", route, **body).status_code == 404, route
        assert send(server, "a", route, **body).status_code != 404, route
    assert send(server, "b", "GET /v1/responses").json()["data"] == []
    assert [send(server, key, f"DELETE /v1/responses/{id}").status_code for key in "ba"] == [
        404,
        200,
    ]


def test_one_user_cannot_take_all_the_room_for_background_responses(server, monkeypatch):
    monkeypatch.setattr(background, "MAX_RUNNING", 1)
    may_end, converse = [], Served.converse

    async def held(*arguments, **options):
        while not may_end:
            await asyncio.sleep(0.01)
        async for piece in converse(*arguments, **options):
            yield piece

    def start(key):
        body = {"input": "Hi", "max_output_tokens": 1, "background": True}
        return send(server, key, "POST /v1/responses", **body).status_code

    monkeypatch.setattr(Served, "converse", held)
    statuses = [*map(start, ("first", "first", "second"))]
    may_end.append(True)
    assert statuses == [200, 429, 200]
    wait_until(lambda: start("first") == 200)


@pytest.mark.parametrize(
    ("path", "field"),
    [
        ("/v1/chat/completions", "messages"),
        ("/v1/completions", "prompt"),
        ("/v1/responses", "input"),
        ("/v1/messages", "messages"),
        ("/api/chat", "messages"),
        ("/api/generate", "prompt"),
    ],
)
def test_cache_hits_and_the_log(server, path, field, caplog):
    text = f"{path} is a secret. " * 4
    caps = {"max_tokens": 1, "max_output_tokens": 1, "options": {"num_predict": 1}}
    body = caps | {field: [{"role": "user", "content": text}] if field == "messages" else text}
    keys = ["a", "b", "first", "second", "a", "b"]
    with caplog.at_level(logging.INFO, "warmline.requests"):
        replies = [send(server, key, f"POST {path}", model=MODEL, **body) for key in keys]
        ids = [reply.raise_for_status().headers["x-request-id"] for reply in replies]
        wait_until(lambda: any(r.fields["id"] == ids[-1] for r in caplog.records))
    by_id = {record.fields["id"]: record.fields for record in caplog.records}
    lines = [by_id[id] for id in ids]
    assert [line["cached_tokens"] >= 32 for line in lines] == [False] * 4 + [True] * 2
    assert not any(line["cached_tokens"] for line in lines[:4])
    assert [line["user"] for line in lines] == [USERS[key].name for key in keys]
    assert {(line["model"], line["status"], line["output_tokens"]) for line in lines} == {
        (MODEL, 200, 1)
    }
    assert "secret" not in str(lines)


def test_what_only_an_admin_or_a_scraper_may_do(server):
    for route, body in {
        "POST /v1/load_lora_adapter": {"lora_name": "x", "lora_path": "x"},
        "POST /v1/unload_lora_adapter": {"lora_name": "x"},
        "POST /api/pull": {"model": MODEL},
        "DELETE /api/delete": {"model": MODEL},
        "POST /api/generate": {"model": MODEL, "keep_alive": 0},
    }.items():
        assert send(server, "b", route, **body).status_code == 403, route
    send(server, "b", "POST /api/generate", prompt="a", keep_alive=0, options={"num_predict": 1})
    assert send(server, "b", "GET /api/ps").json()["models"]
    assert send(server, "scrape", "GET /v1/sessions").status_code == 401
    for key in ("scrape", "b"):
        assert 'request_errors_total{status="403"} 5' in send(server, key, "GET /metrics").text
    assert httpx.get(f"{server.url}/metrics", trust_env=False).headers["x-request-id"]


def test_responses_expire_with_their_blocks_and_sessions_stay(llama, state):
    state.mkdir(exist_ok=True)
    with serving_config(config(llama, state, response_ttl=0.2, truncate=True)) as server:
        server.http.post("/v1/sessions").raise_for_status()
        long = [{"role": "user", "content": "word " * 20}] * 20
        body = {"input": long, "max_output_tokens": 1}
        assert server.http.post("/v1/responses", json=body).json()["dropped_messages"]
        assert server.http.post("/v1/responses", json=body | {"truncation": "disabled"}).is_error
        wait_until(lambda: not server.http.get("/v1/responses").json()["data"])
        wait_until(lambda: not any(state.glob("blocks/*")))
        assert server.http.get("/v1/sessions").json()["data"]
