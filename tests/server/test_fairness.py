"""One client's slow request, large reply or unread stream holds up nobody else."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from itertools import islice

import pytest

from checks import assert_idle, wait_until
from serving import saying, serving
from warmline.chat.turn import Turn
from warmline.inputs import chat_template, grammar
from warmline.inputs.schema import Schema
from warmline.server import wire
from warmline.server.openai import completions

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
LARGE = {"prompt": "a", "n": 8, "max_tokens": 200, "ignore_eos": True, "logprobs": 20}


@pytest.fixture
def server(llama, state):
    with serving(llama, state_dir=state, threads=1) as server:
        yield server


def metric(server, name):
    return float(server.http.get("/metrics").text.split(f"vllm:{name}{{")[1].split()[1])


def blocked(monkeypatch, owner, name):
    """Makes a method wait. Gives events for its being called, and for letting it go on."""
    called, released, method = threading.Event(), threading.Event(), getattr(owner, name)

    def waiting(*arguments, **keywords):
        called.set()
        assert released.wait(30)
        return method(*arguments, **keywords)

    monkeypatch.setattr(owner, name, waiting)
    return called, released


def test_slow_grammars_are_counted_as_waiting_and_a_plain_chat_passes_them(server, monkeypatch):
    _, released = blocked(monkeypatch, type(server._loaded.model_config.grammars), "compile")
    body = CHAT | {"json_schema": {"type": "boolean"}}
    with ThreadPoolExecutor(40) as pool:
        slow = [pool.submit(server.http.post, "/v1/chat/completions", json=body) for _ in range(40)]
        wait_until(lambda: metric(server, "num_requests_waiting") == 40)
        assert server.http.post("/v1/chat/completions", json=CHAT).is_success
        released.set()
    assert all(each.result().is_success for each in slow)


@pytest.mark.parametrize(
    "path",
    [
        *("/v1/chat/completions", "/tokenize", "/v1/messages", "/v1/messages/count_tokens"),
        *("/v1/responses", "/v1/responses/input_tokens", "/v1/responses/compact"),
    ],
)
def test_long_conversations_are_rendered_apart_from_short_ones(server, monkeypatch, path):
    called, released = blocked(monkeypatch, chat_template._LONG_CHAT_WORKER, "call")
    monkeypatch.setattr(chat_template, "MANY_MESSAGES", 2)
    asked = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
    body = CHAT | {"messages": asked, "input": asked, "max_output_tokens": 1, "user": "a" * 10**4}
    with ThreadPoolExecutor(3) as pool:
        slow = [pool.submit(server.http.post, path, json=body) for _ in range(3)]
        wait_until(lambda: called.is_set() and metric(server, "num_requests_waiting") == 3)
        assert server.http.post("/v1/chat/completions", json=CHAT).is_success
        released.set()
    assert all(each.result().is_success for each in slow)


def test_compiled_grammars_are_reused_within_a_bound(server, monkeypatch):
    compiled, check = [], grammar._check_cost
    monkeypatch.setattr(grammar, "_check_cost", lambda *both: (compiled.append(1), check(*both)))

    def say(number):
        body = CHAT | {"max_tokens": 9, "structured_outputs": {"choice": [f"n{number}"]}}
        reply = server.http.post("/v1/chat/completions", json=body).json()
        assert reply["choices"][0]["message"]["content"] == f"n{number}"

    for number in (0, 0, 0):
        say(number)
    assert len(compiled) == 1
    for number in (*range(1, grammar.KEPT_GRAMMARS + 1), 0):
        say(number)
    assert len(compiled) == grammar.KEPT_GRAMMARS + 2


@pytest.mark.parametrize(("count", "words"), [(3000, 1), (510, 200)])
def test_messages_that_cannot_fit_are_refused_unrendered(server, monkeypatch, count, words):
    monkeypatch.delattr(chat_template.ChatTemplate, "render")
    messages = [{"role": "system", "content": f"{n} " * words} for n in range(count)]
    for path in ("/v1/chat/completions", "/v1/responses"):
        response = server.http.post(path, json={"messages": messages, "input": messages})
        assert response.json()["error"]["code"] == "context_length_exceeded"


def test_calls_are_checked_against_their_schemas_off_the_event_loop(server, monkeypatch):
    called, released = blocked(monkeypatch, Turn, "read")
    schema = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}]
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(server.http.post, "/v1/chat/completions", json=CHAT | {"tools": tools})
        assert called.wait(30)
        assert server.http.get("/health").is_success
        released.set()
    assert slow.result().is_success


def test_an_echo_is_written_once_for_all_choices(server, monkeypatch):
    lengths, write = [], completions._Completion._logprobs

    def counting(self, offset, tokens, rows):
        lengths.append(len(tokens))
        return write(self, offset, tokens, rows)

    monkeypatch.setattr(completions._Completion, "_logprobs", counting)
    body = LARGE | {"prompt": [5] * 30, "echo": True, "max_tokens": 1}
    choices = server.http.post("/v1/completions", json=body).json()["choices"]
    assert [len(choice["logprobs"]["text_offset"]) for choice in choices] == [31] * 8
    assert lengths == [30] + [1] * 8


def test_log_probabilities_are_written_off_the_event_loop(server, monkeypatch):
    called, released = blocked(monkeypatch, completions._Completion, "_logprobs")
    with ThreadPoolExecutor(1) as pool:
        large = pool.submit(server.http.post, "/v1/completions", json=LARGE | {"max_tokens": 2})
        assert called.wait(30)
        assert server.http.get("/health").is_success
        released.set()
    assert len(large.result().json()["choices"]) == 8


def test_a_silent_response_stream_sends_events_and_not_only_comments(server, monkeypatch):
    monkeypatch.setattr(wire, "KEEP_ALIVE_SECONDS", 0.01)
    _, released = blocked(monkeypatch, server._loaded.engine.scheduler, "admit")
    events = []
    with server.openai.responses.stream(model="base", input="Hi", max_output_tokens=2) as stream:
        for event in stream:
            events.append(event)
            if sum(each.type == "response.in_progress" for each in events) == 3:
                released.set()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].response.usage.output_tokens


@pytest.mark.parametrize(
    ("path", "sign"),
    [("chat/completions", ": keep-alive"), ("responses", "in_progress"), ("messages", "ping")],
)
def test_a_stream_stays_alive_while_a_call_is_held_back(server, monkeypatch, path, sign):
    monkeypatch.setattr(wire, "KEEP_ALIVE_SECONDS", 0.01)
    called, released = blocked(monkeypatch, Schema, "problem_with")
    tool = {"name": "f", "strict": True} | ({"input_schema": {}} if path == "messages" else {})
    body = CHAT | {"input": "Hi", "max_tokens": 80, "stream": True}
    body["tools"] = [tool | {"type": "function"} if path == "responses" else tool]
    with (
        saying(server, '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'),
        server.http.stream("POST", f"/v1/{path}", json=body) as stream,
    ):
        lines = stream.iter_lines()
        signs = (line for line in lines if called.is_set() and sign in line)
        assert len([*islice(signs, 8)]) == 8
        released.set()
        assert '"name":"f"' in "".join(lines)


def test_checking_a_reply_against_its_schema_holds_up_no_other(server, monkeypatch):
    called, released = blocked(monkeypatch, Schema, "problem_with")
    body = CHAT | {"json_schema": {"enum": [1], "not": {"const": 2}}, "max_tokens": 9}
    with ThreadPoolExecutor(1) as pool:
        checked = pool.submit(server.http.post, "/v1/chat/completions", json=body)
        assert called.wait(30)
        assert server.http.post("/v1/chat/completions", json=CHAT, timeout=20).is_success
        released.set()
    assert checked.result().json()["choices"][0]["message"]["content"] == "1"


def unread_stream(server):
    server.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    connection = HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", "/v1/completions", json.dumps(LARGE | {"stream": True}))
    wait_until(lambda: metric(server, "generation_tokens_total"))
    assert_idle(server)
    return closing(connection)


def test_an_unread_stream_is_counted_and_dropped_quietly(server, capfd):
    with unread_stream(server):
        assert metric(server, "generation_tokens_total") < 8 * 200
    wait_until(lambda: metric(server, "generation_tokens_total") == 8 * 200)
    assert "ERROR" not in capfd.readouterr().err


def test_an_unread_stream_does_not_outlast_the_drain(llama, state, capfd):
    with serving(llama, state_dir=state, threads=1) as server:
        stream = unread_stream(server)
    with stream:  # uvicorn logs an error when it has to cancel a request itself
        assert "ERROR" not in capfd.readouterr().err
