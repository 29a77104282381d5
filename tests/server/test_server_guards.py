"""Bad requests, limits, access, hang-ups and shutting down."""

import asyncio
import json
import random
import signal
import socket
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import httpx
import pytest

import tiny
from checks import SMOLLM, assert_idle, wait_until
from serving import serving, serving_process
from warmline.server import guard, wire
from warmline.server.body_limits import MAX_BODY_BYTES, MAX_TEXT_BYTES, read_body
from warmline.server.failures import Failure
from warmline.server.guard import Access
from warmline.server.users import OPERATOR

CHAT = "/v1/chat/completions"
ASKED = [{"role": "user", "content": "Hi"}]
FUNCTION = {"name": "f", "parameters": {"type": "object", "properties": {"a": {"type": "null"}}}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
SCHEMA = {"type": "json_schema", "schema": {"type": "boolean"}}
# A valid body for each route, using as many fields as it can.
BODIES = {
    CHAT: {
        "messages": [
            *ASKED,
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "content": [{"text": "a"}]},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {"type": "json_schema", "json_schema": SCHEMA},
        "chat_template_kwargs": {"a": 1},
        "logit_bias": {"5": 1},
        "stop": ["a"],
        "seed": 1,
        "cache_salt": "s",
        "truncation": "auto",
        "max_tokens": 1,
    },
    "/v1/completions": {
        "prompt": [[5]],
        "structured_outputs": {"choice": ["a"]},
        "echo": True,
        "logprobs": 1,
        "n": 1,
        "max_tokens": 1,
    },
    "/v1/responses": {
        "input": [*ASKED, {"type": "function_call", "name": "f", "arguments": "{}"}],
        "tools": [{"type": "function", **FUNCTION}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "f"}]},
        "text": {"format": SCHEMA},
        "reasoning": {"effort": "low"},
        "instructions": "a",
        "max_output_tokens": 1,
    },
    "/v1/messages": {
        "messages": [{"role": "user", "content": [{"type": "tool_result", "content": "a"}]}],
        "system": [{"text": "a"}],
        "tools": [{"name": "f", "input_schema": FUNCTION["parameters"]}],
        "tool_choice": {"type": "tool", "name": "f"},
        "max_tokens": 1,
    },
    "/v1/sessions": {
        "messages": ASKED,
        "created": 1,
        "adapter": None,
        "history": {"text": "a", "token_ids": [1], "marks": [[1, 1, 1, 1]]},
    },
    "/tokenize": {"messages": ASKED},
    "/detokenize": {"tokens": [5]},
}
ODD_VALUES = (
    None,
    True,
    -1,
    10**30,
    1e308,
    float("nan"),
    "",
    "\ud800\0",
    [],
    [[]],
    [None],
    {},
    {"a": {}},
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(SMOLLM, Access(max_requests=2), max_num_seqs=1, disk_cache_bytes=0) as server:
        yield server


def each_mutation(value):
    """Copies with one value, at any depth, replaced by an odd one."""
    yield from ODD_VALUES
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        for mutated in each_mutation(value[key]):
            copy = value.copy()
            copy[key] = mutated
            yield copy


@pytest.mark.parametrize("path", BODIES)
def test_a_clients_mistake_is_never_a_5xx(path, folder, state):
    tiny.edit_json(folder / "config.json", max_position_embeddings=1024)
    with serving(folder, state_dir=state) as server:  # or its odd sessions would meet other tests
        assert server.http.post(path, json=BODIES[path]).status_code == 200
        for body in each_mutation(BODIES[path]):
            response = server.http.post(path, content=json.dumps(body))
            assert response.status_code in (200, 400), (body, response.text)
            assert response.status_code == 200 or response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "JSON"),
        (b'{"messages": [}', 400, "not JSON: Expecting value, at character 14"),
        (json.dumps({"messages": ASKED}).encode("utf-16"), 400, "send it as UTF-8"),
        ({"messages": [{"role": "user", "text": "Hi"}]}, 400, "a user message has no content"),
        (b"\xff", 400, "body"),
        (b"[" * 10**6, 400, "nested"),
        (b" " * (MAX_TEXT_BYTES + 1), 413, "besides base64"),
        (json.dumps("語" * (MAX_TEXT_BYTES // 5)).encode(), 413, "besides base64"),
        (b'["' + b"A" * MAX_TEXT_BYTES + b'",' + b"[" * 100, 400, "nested"),
        ({"messages": ASKED, "n": 10**6}, 400, "n: "),
        ({"messages": ASKED, "logprobs": True, "top_logprobs": 21}, 400, "top_logprobs"),
        ({"messages": ASKED, "audio": {}}, 400, "audio is not supported"),
        ({"messages": ASKED, "tool_choice": "required"}, 400, "no tools"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "images"),
    ],
    ids=lambda value: repr(value)[-24:],
)
def test_refusals_name_their_cause(server, body, status, cause):
    response = server.http.post(CHAT, content=body if isinstance(body, bytes) else json.dumps(body))
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize("number", ["NaN", "-Infinity", "1e999"])
@pytest.mark.parametrize("path", BODIES)
def test_a_number_that_json_lacks_is_refused_at_any_depth(server, path, number):
    body = json.dumps(BODIES[path] | {"metadata": {"a": ["NUMBER"]}}).replace('"NUMBER"', number)
    response = server.http.post(path, content=body)
    assert response.status_code == 400
    assert "NaN or infinite" in response.json()["error"]["message"]


def test_brackets_in_text_are_not_nesting(server):
    assert server.http.post("/tokenize", json={"prompt": '\\"[{' * 200}).status_code == 200


def test_a_foreign_page_is_kept_out(server):
    def status(**headers):
        return server.http.get("/v1/sessions", headers=headers).status_code

    assert status(origin=server.url) == status(host="localhost:1") == status(host="[::1]") == 200
    assert status(host="evil.example") == status(host="127.0.0.1.evil.example") == 403
    assert status(origin="https://evil.example") == status(origin="null") == 403


def test_an_api_key_and_an_allowed_origin(llama):
    with serving(
        llama, Access({"secret": OPERATOR}, allowed_origins=("https://ui.example",))
    ) as server:
        assert server.openai.models.list().data
        assert server.anthropic.messages.count_tokens(model="base", messages=ASKED).input_tokens
        for path in ("/v1/models", "/v1/sessions", "/metrics", "/tokenizer_info"):
            assert (
                server.http.get(path, headers={"authorization": "Bearer wrong"}).status_code == 401
            )
        assert server.http.get("/health").status_code == 200
        asking = {"origin": "https://ui.example", "access-control-request-method": "POST"}
        allowed = server.http.options(CHAT, headers=asking).headers["access-control-allow-origin"]
        assert allowed == "https://ui.example"


@contextmanager
def left_hanging(server, **body):
    connection = HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", "/v1/completions", json.dumps({"ignore_eos": True} | body))
    yield connection
    connection.close()


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_and_hanging_up_while_running_or_queued(server, stream):
    scheduler, body = (
        server._loaded.engine.scheduler,
        {"prompt": "a", "max_tokens": 8000, "stream": stream},
    )
    with left_hanging(server, **body):
        wait_until(lambda: scheduler.running)
        with left_hanging(server, **body):
            wait_until(lambda: scheduler.waiting)
            refused = server.http.post(CHAT, json={"messages": ASKED})
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            assert server.http.get("/v1/models").status_code == 200
        wait_until(lambda: not scheduler.waiting)
        assert scheduler.running
    assert_idle(server)


def test_a_large_body_takes_more_of_the_queue_or_is_refused_unread(server):
    def announcing(size):
        connection = HTTPConnection(server.url.removeprefix("http://"))
        connection.request("POST", CHAT, headers={"content-length": size})
        return closing(connection)

    def status():
        return server.http.post(
            "/v1/completions", json={"prompt": "a", "max_tokens": 1}
        ).status_code

    with announcing(MAX_BODY_BYTES + 1) as connection:
        assert connection.getresponse().status == 413
    with announcing(MAX_TEXT_BYTES):
        wait_until(lambda: status() == 429)
    wait_until(lambda: status() == 200)


def test_a_body_may_not_outgrow_the_size_that_it_declared():
    async def receive():
        return {"type": "http.request", "body": b"A" * 2**20, "more_body": True}

    with pytest.raises(Failure, match=f"larger than {MAX_TEXT_BYTES:,} bytes, and its Content"):
        asyncio.run(read_body(receive, declared_bytes=1))


def test_keep_alives_in_a_long_prompt_and_a_retry_that_resumes(server, monkeypatch):
    monkeypatch.setattr(wire, "KEEP_ALIVE_SECONDS", 0.01)
    rng = random.Random(0)
    prompt = [rng.randrange(1000) for _ in range(8000)]
    with left_hanging(server, prompt=prompt, stream=True) as connection:
        assert connection.getresponse().readline() == b": keep-alive\n"
        wait_until(lambda: any(s.computed for s in server._loaded.engine.scheduler.running))
    assert_idle(server)
    usage = server.openai.completions.create(model="base", prompt=prompt[:520], max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens == 512


def test_a_client_that_stops_reading_gives_up_its_place(llama, monkeypatch):
    monkeypatch.setattr(guard, "UNREAD_SECONDS", 0.05)
    with serving(llama, Access(max_requests=1)) as server:
        server.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        long = {"prompt": "a", "n": 8, "max_tokens": 200, "ignore_eos": True, "logprobs": 20}
        with left_hanging(server, stream=True, **long) as connection:
            assert connection.getresponse().status == 200
            wait_until(lambda: server.http.post("/v1/completions", json={"prompt": "a"}).is_success)
        assert_idle(server)


@pytest.mark.parametrize(
    ("drain_seconds", "choices", "ending"), [(30, 4, '"length"'), (0, 256, "shutting_down")]
)
def test_sigterm_lets_requests_finish_or_gives_an_error_to_retry_on(
    llama, drain_seconds, choices, ending
):
    flags = ("--drain-seconds", str(drain_seconds), "--max-num-seqs", "1")
    with serving_process(llama, *flags) as (process, url):
        body = {"prompt": "a", "n": choices, "max_tokens": 500, "ignore_eos": True, "stream": True}
        with httpx.stream("POST", f"{url}/v1/completions", json=body) as response:
            lines = response.iter_lines()
            next(lines)
            process.send_signal(signal.SIGTERM)
            *_, last, done = filter(None, lines)
        assert (ending in last, done) == (True, "data: [DONE]")
        assert process.wait(30) == 0
        (line,) = process.stderr
        assert f"status={200 if drain_seconds else 503} " in line
