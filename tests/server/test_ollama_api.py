"""Through Ollama's own client."""

import base64
import json
from datetime import UTC, datetime

import ollama as client_library
import pydantic
import pytest

import encoders
import tiny
from checks import wait_until
from serving import saying, serving_config
from warmline.errors import InputError
from warmline.runtime.option_values import parse_duration
from warmline.runtime.options import Options
from warmline.server.catalog import ServedModel
from warmline.server.ollama.fields import ChatBody
from warmline.server.service import ServiceConfig

ASKED = [{"role": "user", "content": "Hi"}]
SHORT = {"num_predict": 6, "temperature": 0}
CALL = '<tool_call>\n{"name": "f", "arguments": {"ok": true}}\n</tool_call>'


class Answer(pydantic.BaseModel):
    ok: bool


def f(ok: bool) -> str:
    """Does it."""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    new = tmp_path_factory.mktemp
    chat = tiny.save_llama(new("chat"), max_position_embeddings=2048)
    (chat / "chat_template.jinja").write_text(tiny.TEMPLATE + "{# </think> #}")
    options = Options(state_dir=new("state"), threads=1)
    sources = {"chat": chat, "vectors:v1": encoders.save_model("bert", new("vectors"))}
    models = [ServedModel(str(source), [name], options) for name, source in sources.items()]
    with serving_config(ServiceConfig(models, options)) as server:
        server.ollama = client_library.Client(server.url, trust_env=False)
        assert server.ollama.generate("chat").done_reason == "load"
        server._loaded = models[0].loaded
        yield server


def test_a_stream_and_a_whole_reply_equal_openais(server):
    whole = server.ollama.chat("Chat:latest", ASKED, options=SHORT, logprobs=True, top_logprobs=2)
    *pieces, last = server.ollama.chat("chat", ASKED, options=SHORT, stream=True)
    theirs = server.openai.chat.completions.create(
        model="chat", messages=ASKED, max_tokens=6, temperature=0
    )
    text = "".join(piece.message.content for piece in pieces)
    assert text == whole.message.content == theirs.choices[0].message.content
    assert (last.done, last.done_reason, last.eval_count) == (True, "length", 6)
    assert last.prompt_eval_count == theirs.usage.prompt_tokens
    assert last.total_duration > last.prompt_eval_duration > 0
    assert [len(row.top_logprobs) for row in whole.logprobs] == [2] * 6

    first = server.ollama.generate("chat", "Hi", options=SHORT)
    second = server.ollama.generate("chat", "Hi", options=SHORT, context=first.context)
    assert first.response == text
    assert second.context[: len(first.context)] == first.context
    raw = server.ollama.generate("chat", "Hi", options=SHORT, raw=True)
    plain = server.openai.completions.create(model="chat", prompt="Hi", max_tokens=6, temperature=0)
    assert raw.response == plain.choices[0].text


def test_tools_thinking_and_format(server):
    with saying(server, f"<think>hm</think>So{CALL}"):
        message = server.ollama.chat("chat", ASKED, tools=[f], think=True).message
        pieces = [p.message for p in server.ollama.chat("chat", ASKED, tools=[f], stream=True)]
    assert (message.thinking, message.content) == ("hm", "So")
    assert [call for piece in pieces for call in piece.tool_calls or ()] == message.tool_calls
    assert message.tool_calls[0].function.arguments == {"ok": True}
    history = [*ASKED, message, {"role": "tool", "content": "Done.", "tool_name": "f"}]
    assert server.ollama.chat("chat", history, tools=[f], options=SHORT).done
    with saying(server, '<think></think>{"ok": true}'):
        for format in ("json", Answer.model_json_schema()):
            reply = server.ollama.generate("chat", "Hi", format=format)
            assert json.loads(reply.response) == {"ok": True}
    with saying(server, "<think></think>No."):
        reply = server.ollama.chat("chat", ASKED, format={"enum": [1]}, options={"num_predict": 40})
    assert json.loads(reply.message.content) == 1


def test_images_become_parts_and_results_find_their_calls():
    jpeg = base64.b64encode(b"\xff\xd8\xff\xe0" + bytes(20)).decode()
    calls = [{"function": {"name": name}} for name in "fg"]
    body = ChatBody(
        messages=[
            {"role": "user", "content": "What?", "images": [jpeg]},
            {"role": "assistant", "tool_calls": calls},
            {"role": "tool", "tool_name": "g"},
            {"role": "tool"},
        ]
    )
    asked, caller, *results = body.chat(body.messages, (), None).messages
    assert asked["content"] == [
        {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{jpeg}"}},
        {"type": "text", "text": "What?"},
    ]
    assert [r["tool_call_id"] for r in results] == [c["id"] for c in caller["tool_calls"]][::-1]


def test_num_ctx_drops_the_oldest_turns(server):
    long = [{"role": role, "content": "word " * 9} for role in ["user", "assistant"] * 9] + ASKED
    counts = [
        server.ollama.chat("chat", long, options=SHORT | more).prompt_eval_count
        for more in ({"num_ctx": 128}, {}, {"num_ctx": 10**6})
    ]
    assert counts[0] <= 128 - 6 < counts[1] == counts[2]
    with pytest.raises(client_library.ResponseError, match=r"^prompt is too long"):
        server.ollama.generate("chat", "word " * 3000)


def test_listing_showing_embedding_and_keep_alive(server):
    ollama = server.ollama
    assert [(m.model, m.size > 0) for m in ollama.list().models] == [
        ("chat", True),
        ("vectors:v1", True),
    ]
    assert ollama.show("vectors:v1").capabilities == ["embedding"]
    assert ollama.show("chat").capabilities == ["completion", "tools", "thinking"]
    assert ollama.show("chat").modelinfo["llama.context_length"] == 2048
    assert len(ollama.ps().models) == 1
    assert len(ollama.embed("vectors:v1", ["a", "b"], keep_alive="1h").embeddings) == 2
    assert 3500 < (ollama.ps().models[1].expires_at - datetime.now(UTC)).total_seconds() <= 3600
    assert "vllm:kv_cache_usage_perc" in server.http.get("/metrics").text
    assert ollama.chat("vectors:v1", keep_alive=0).done_reason == "unload"
    wait_until(lambda: len(ollama.ps().models) == 1)
    for call, status in ((ollama.show, 404), (ollama.pull, 403), (ollama.delete, 403)):
        with pytest.raises(client_library.ResponseError) as raised:
            call("other")
        assert raised.value.status_code == status


def test_durations():
    given = ("5m", "1h30m", "1.5s", "250ms", "90", 0, "0", -1, "-1m")
    assert [parse_duration("x", each) for each in given] == [
        *(300, 5400, 1.5, 0.25, 90, 0, 0),
        *[float("inf")] * 2,
    ]
    for bad in ("", "soon", "5 minutes", True, [], "1" * 99 + "x"):
        with pytest.raises(InputError, match="5m"):
            parse_duration("x", bad)


def test_a_server_with_no_models_named_follows_the_disk(llama, hub, ollama, tmp_path):
    state = tmp_path / "unshared"
    hub.publish("org/tiny", llama)
    options = Options(state_dir=state, threads=1)
    with serving_config(ServiceConfig([], options, enable_model_admin=True)) as server:
        client = client_library.Client(server.url, trust_env=False)
        for name in ("org/tiny", str(llama)):
            with pytest.raises(client_library.ResponseError, match="does not exist"):
                client.generate(name, "Hi")
        with pytest.raises(client_library.ResponseError, match="not a model on"):
            client.pull(str(llama))
        assert not hub.requests

        *progress, last = client.pull("hf.co/org/tiny", stream=True)
        assert last.status == "success"
        assert progress[-1].completed == (llama / "model.safetensors").stat().st_size
        assert client.generate("hf.co/org/tiny:latest", "Hi", options=SHORT).eval_count == 6
        assert client.delete("org/tiny").status == "success"
        assert client.list().models == client.ps().models == []
        assert not [*hub.cache.glob("models--*"), *state.glob("weights/*.packed")]
