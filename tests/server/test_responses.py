"""Counting, listing, background mode and compaction in the Responses API, through the real SDK."""

import threading
from contextlib import contextmanager

import openai
import pytest

import tiny
from checks import assert_idle, wait_until
from serving import MODEL, saying, serving
from warmline.server import background

TOOLS = [{"type": "function", "name": "f", "parameters": {"type": "object"}, "strict": False}]
HISTORY = [
    {"role": "developer", "content": "Rules"},
    {"role": "user", "content": "Look it up."},
    {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Hm."}]},
    {"role": "assistant", "content": "I will."},
    {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"a":1}'},
    {"type": "function_call_output", "call_id": "c", "output": "A long result. " * 40},
]
SHORT = {"model": MODEL, "max_output_tokens": 8, "temperature": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_llama(tmp_path_factory.mktemp("model"), max_position_embeddings=2048)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def server(model, store):
    with serving(model, state_dir=store, threads=1) as server:
        yield server


@contextmanager
def held(server):
    """No step starts until the block ends."""
    backend, released = server._loaded.engine.backend, threading.Event()
    submit = backend.submit
    backend.submit = lambda step: released.wait(30) and submit(step)
    try:
        yield
    finally:
        released.set()
        del backend.submit


def test_input_tokens_are_those_that_a_response_uses(server):
    responses = server.openai.responses
    parent = responses.create(input=HISTORY, tools=TOOLS, **SHORT)
    for fields in (
        {"input": HISTORY, "tools": TOOLS, "instructions": "Be brief."},
        {"input": "And then?", "previous_response_id": parent.id},
    ):
        counted = responses.input_tokens.count(model=MODEL, **fields).input_tokens
        assert counted == responses.create(**fields, **SHORT).usage.input_tokens
    assert responses.input_tokens.count(input="é " * 3000).input_tokens > 2048


def test_input_items_come_in_pages_and_make_the_same_prompt(server):
    responses = server.openai.responses
    response = responses.create(input=HISTORY, **SHORT)
    items = list(responses.input_items.list(response.id, order="asc", limit=4))
    assert [item.type for item in items] == [item.get("type", "message") for item in HISTORY]
    newest = responses.input_items.list(response.id, limit=4)
    assert (newest.data, newest.has_more) == (items[:1:-1], True)
    for again in ([item.to_dict() for item in items], [{"id": item.id} for item in items]):
        assert responses.create(input=again, **SHORT).output_text == response.output_text
    child = responses.create(input="More.", previous_response_id=response.id, **SHORT)
    asked, answered, *_ = responses.input_items.list(child.id).data
    assert (asked.content[0].text, answered.content[0].text) == ("More.", response.output_text)
    with pytest.raises(openai.NotFoundError, match="no input item"):
        responses.input_items.list(response.id, after="nothing")


def test_a_background_response_ends_as_a_plain_one_does(server):
    responses = server.openai.responses
    with held(server):
        id = responses.create(input="Hi", background=True, **SHORT).id
        assert responses.retrieve(id).status == "in_progress"
        assert responses.input_items.list(id).data[0].content[0].text == "Hi"
        with pytest.raises(openai.ConflictError, match="in progress"):
            responses.create(input="More.", previous_response_id=id, **SHORT)
    wait_until(lambda: responses.retrieve(id).status == "incomplete")
    plain = responses.create(input="Hi", **SHORT)
    assert responses.cancel(id).output_text == plain.output_text
    with pytest.raises(openai.BadRequestError, match="only a background"):
        responses.cancel(plain.id)
    with pytest.raises(openai.BadRequestError, match="store"):
        responses.create(input="Hi", background=True, store=False, **SHORT)


def test_a_background_stream_outlives_its_client_and_is_resumed(server):
    responses = server.openai.responses
    with held(server), responses.create(input="Hi", background=True, stream=True, **SHORT) as left:
        first = next(left)
    rest = list(responses.retrieve(first.response.id, stream=True, starting_after=0))
    assert [event.sequence_number for event in rest] == list(range(1, len(rest) + 1))
    assert rest[-1].response == responses.retrieve(first.response.id)


def test_any_server_on_the_same_store_cancels_a_response(server, model, store, monkeypatch):
    monkeypatch.setattr(background, "HEARTBEAT_SECONDS", 0.01)
    with serving(model, state_dir=store, threads=1) as other:
        for asked in (server, other):
            with held(server):
                stream = server.openai.responses.create(
                    input="Hi", background=True, stream=True, **SHORT
                )
                id = next(stream).response.id
                assert asked.openai.responses.cancel(id).status == "cancelled"
                assert [event.type for event in stream] == ["response.in_progress"]
            assert_idle(server)
            assert server.openai.responses.retrieve(id).status == "cancelled"


def test_a_background_response_is_never_left_in_progress(server, monkeypatch):
    responses = server.openai.responses
    with held(server), monkeypatch.context() as patch:
        id = responses.create(input="Hi", background=True, **SHORT).id
        patch.setattr(background, "MAX_RUNNING", 1)
        with pytest.raises(openai.RateLimitError):
            responses.create(input="Hi", background=True, **SHORT)
        patch.setattr(background, "ABANDONED_SECONDS", -1)  # as if its process had been killed
        assert "server stopped" in responses.retrieve(id).error.message
        responses.delete(id)
    assert_idle(server)
    monkeypatch.setattr(server._loaded.engine.backend, "submit", lambda step: 1 / 0)
    id = responses.create(input="Hi", background=True, **SHORT).id
    wait_until(lambda: responses.retrieve(id).status == "failed")


def test_compaction_reuses_the_cache_and_keeps_what_was_asked(server):
    responses = server.openai.responses
    parent = responses.create(input=HISTORY, tools=TOOLS, **SHORT)
    with saying(server, " It was found."):
        first = responses.compact(model=MODEL, previous_response_id=parent.id, tools=TOOLS)
    assert first.usage.input_tokens_details.cached_tokens > parent.usage.input_tokens - 16
    with saying(server, " It was told."):
        second = responses.compact(model=MODEL, input=first.output)
    for compacted, summary in ((first, "It was found."), (second, "It was told.")):
        after = responses.create(input=compacted.output, **SHORT)
        items = responses.input_items.list(after.id, order="asc")
        texts = [item.content[0].text.splitlines()[-1] for item in items]
        assert texts == ["Rules", "Look it up.", summary]
    for content in ("gAAAA", "warmline:e30="):
        with pytest.raises(openai.BadRequestError, match="compaction item"):
            responses.create(input=[{"type": "compaction", "encrypted_content": content}], **SHORT)


@pytest.mark.parametrize("start", ["", "\n"])
def test_a_model_that_would_end_at_once_still_writes_a_summary(server, start):
    with saying(server, start):
        compacted = server.openai.responses.compact(model=MODEL, input=HISTORY)
    assert compacted.usage.output_tokens > 2
