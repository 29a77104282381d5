"""Scripted replies under public chat templates reach each API's SDK alike, streamed or not."""

import json
import os
from functools import cache
from pathlib import Path

import pytest

import tiny
from histories import SPECIAL_TOKENS
from serving import MODEL, saying, serving
from warmline.inputs.chat_template import ChatTemplate

FOLDER = Path(os.environ.get("LLAMA_CPP", "/nonexistent"), "models/templates")
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="needs LLAMA_CPP")

QWEN3, QWEN35, GEMMA4 = "Qwen-Qwen3-0.6B", "Qwen3.5-4B", "google-gemma-4-31B-it"
MINISTRAL, NEMO = "mistralai-Ministral-3-14B-Reasoning-2512", "mistralai-Mistral-Nemo-Instruct-2407"
ASKED = [{"role": "user", "content": "Hi"}]
PROPERTIES = {
    "s": {"type": "string"},
    "e": {"enum": ["1", "2"]},
    "v": {"allOf": [{"type": "string"}]},
    "n": {"anyOf": [{"type": "integer"}, {"const": "auto"}]},
}
SCHEMA = {"type": "object", "properties": PROPERTIES}
MARKUP, XML = 'a } b " c </tool_call> d', "<a><parameter>x</parameter></a>"
JSON = '{"name": "run", "arguments": {"s": "a\nb"}}'
PARAMETER = '<parameter name="x">1</parameter><parameter name="y">2</parameter>'
QUOTING = f'<invoke name="run">\n<parameter name="s"><p>{PARAMETER}</p></parameter>\n</invoke>'


def function(**words):
    values = "".join(f"<parameter={key}>\n{word}\n</parameter>\n" for key, word in words.items())
    return f"<function=run>\n{values}</function>"


def qwen35(**words):
    return f"</think>\n\n<tool_call>\n{function(**words)}\n</tool_call>"


def gemma(member):
    return f"<|tool_call>call:run{{{member}}}<tool_call|>"


# The template and the reply, and then its reasoning, its text and its calls' arguments.
REPLIES = [
    (QWEN35, qwen35(s=MARKUP), "", "", [{"s": MARKUP}]),
    (QWEN35, qwen35(s=XML), "", "", [{"s": XML}]),
    (QWEN35, qwen35(e=1, v="3.10", n=5), "", "", [{"e": "1", "v": "3.10", "n": 5}]),
    (QWEN35, f"Hm.</think>{function(s='a')}", "Hm.", "", [{"s": "a"}]),
    (QWEN35, f"Hm.\n<tool_call>\n{function()}\n</tool_call>", "Hm.", "", [{}]),
    (QWEN3, JSON, "", "", [{"s": "a\nb"}]),
    (QWEN3, f"So.\n<tool_call>\n{JSON}\n</tool_call>", "", "So.", [{"s": "a\nb"}]),
    (GEMMA4, gemma(f's:<|"|>{MARKUP}<|"|>'), "", "", [{"s": MARKUP}]),
    (GEMMA4, gemma('s: "Paris, Texas: US"'), "", "", [{"s": "Paris, Texas: US"}]),
    (MINISTRAL, '[THINK]Hm.[/THINK][TOOL_CALLS]run[ARGS]{"n": 1}', "Hm.", "", [{"n": 1}]),
    ("MiniMax-M2", f"</think>{QUOTING}", "", QUOTING, []),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tiny.save_llama(tmp_path_factory.mktemp("model"), max_position_embeddings=4096)
    with serving(folder, state_dir=tmp_path_factory.mktemp("state"), threads=1) as server:
        yield server


@cache
def template(name):
    return ChatTemplate({"default": (FOLDER / f"{name}.jinja").read_text()}, SPECIAL_TOKENS)


def use(server, name):
    server._loaded.template = template(name)


def chat(server, is_streamed, tool, cap, **more):
    asked = {"model": MODEL, "messages": ASKED, "max_tokens": cap, "extra_body": more}
    asked["tools"] = [{"type": "function", "function": tool}]
    reply = server.openai.chat.completions.create(**asked, stream=is_streamed)
    pieces = [c.choices[0].delta for c in reply] if is_streamed else [reply.choices[0].message]
    return (
        "".join(getattr(piece, "reasoning", "") for piece in pieces),
        "".join(piece.content or "" for piece in pieces),
        [json.loads(c.function.arguments) for piece in pieces for c in piece.tool_calls or ()],
    )


def responses(server, is_streamed, tool, cap, **more):
    asked = {"model": MODEL, "input": ASKED, "max_output_tokens": cap, "extra_body": more}
    asked["tools"] = [{"type": "function", "strict": False, **tool}]
    reply = server.openai.responses.create(**asked, stream=is_streamed)
    if is_streamed:
        items = [event.item for event in reply if event.type == "response.output_item.done"]
    else:
        items = reply.output
    return (
        "".join(item.content[0].text for item in items if item.type == "reasoning"),
        "".join(item.content[0].text for item in items if item.type == "message"),
        [json.loads(item.arguments) for item in items if item.type == "function_call"],
    )


def messages(server, is_streamed, tool, cap, **more):
    asked = {"model": MODEL, "messages": ASKED, "max_tokens": cap, "extra_body": more}
    asked["tools"] = [{**tool, "input_schema": tool["parameters"]}]
    if is_streamed:
        with server.anthropic.messages.stream(**asked) as stream:
            blocks = stream.get_final_message().content
    else:
        blocks = server.anthropic.messages.create(**asked).content
    return (
        "".join(block.thinking for block in blocks if block.type == "thinking"),
        "".join(block.text for block in blocks if block.type == "text"),
        [block.input for block in blocks if block.type == "tool_use"],
    )


def received(server, said, apis=(chat, responses, messages), tool=(), cap=200, **more):
    tool = {"name": "run", "parameters": SCHEMA, **dict(tool)}
    with saying(server, said):
        first, *others = (
            api(server, is_streamed, tool, cap, **more)
            for api in apis
            for is_streamed in (False, True)
        )
    assert others == [first] * len(others)
    return first


@pytest.mark.parametrize("case", REPLIES, ids=lambda case: case[0])
def test_a_reply_is_parted_and_its_arguments_are_whole(server, case):
    use(server, case[0])
    assert received(server, case[1]) == case[2:]


def test_a_thought_is_free_of_stop_strings_and_grammars_but_not_of_its_budget(server):
    use(server, QWEN3)
    said = "<think>End: <tool_call></think>Yes End: no"
    stops = {"stop": ["End:"], "stop_sequences": ["End:"]}
    parts = received(server, said, (chat, messages), {"strict": True}, **stops)
    assert parts == ("End: <tool_call>", "Yes ", [])
    thinking = {"type": "enabled", "budget_tokens": 20}
    thought, text, _ = received(server, "<think>" + "~" * 60, [messages], thinking=thinking)
    assert 0 < len(thought) <= 20 < len(text)


@pytest.mark.parametrize("rule", [{"const": "K"}, {"pattern": "^k$"}, {"maxLength": 2}])
def test_a_strict_tool_is_held_to_its_schema(server, rule):
    use(server, QWEN35)
    unit = {"type": "object", "properties": {"s": {"type": "string", **rule}}}
    said, tool = qwen35(s="kelvin"), {"parameters": unit, "strict": True}
    body = {"messages": ASKED, "tools": [{"function": {"name": "run", **tool}}], "max_tokens": 120}
    with saying(server, said):
        reply = server.http.post("/v1/chat/completions", json=body | {"temperature": 0})
    assert reply.is_success and "kelvin" not in reply.text


def test_a_required_call_that_the_cap_cuts_leaves_no_text(server):
    use(server, QWEN3)
    said = f"<tool_call>\n{JSON}"
    assert received(server, said, (chat, responses), cap=12, tool_choice="required") == ("", "", [])


@pytest.mark.parametrize("name", ["google-gemma-2-2b-it", NEMO, MINISTRAL, QWEN35])
def test_odd_histories_are_answered(server, name):
    use(server, name)
    call = {"type": "tool_use", "id": "toolu_1", "name": "f", "input": {}}
    blocks = [{"type": "tool_result", "tool_use_id": "toolu_1"}, {"type": "text", "text": "And?"}]
    mixed = [{"role": "assistant", "content": [call]}, {"role": "user", "content": blocks}]
    null = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "null"}}]}
    for path, more in (
        ("chat/completions", ASKED),
        ("chat/completions", [null, {"role": "tool", "content": "4"}]),
        ("messages", mixed),
    ):
        reply = server.http.post(f"/v1/{path}", json={"messages": ASKED + more, "max_tokens": 1})
        assert reply.is_success, reply.text
