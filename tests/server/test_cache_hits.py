"""What agents do to a conversation between turns, and what each API's `usage` says was reused."""

import json

import pytest

import tiny
from serving import saying, serving
from warmline.engine.step import BLOCK_TOKENS

# As Qwen3's does, it shows reasoning when it is sent, and writes arguments itself.
TEMPLATE = """\
{{ tools | tojson }}{% for m in messages %}<|start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}\
{% for c in m.tool_calls %}<tool_call>
{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}
</tool_call>{% endfor %}<|end|>
{% endfor %}{% if add_generation_prompt %}<|start|>assistant
{% endif %}"""
RULES, THOUGHT = "Follow the rules. " * 6, "I should write it."
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "data": {"type": "string"}}}
ARGUMENTS = {"path": "é.txt", "data": "Many words. " * 4}
CALL = json.dumps({"name": "write", "arguments": ARGUMENTS}, ensure_ascii=False)
REPLY = f"<think>{THOUGHT}</think><tool_call>\n{CALL}\n</tool_call>"
QUESTION = {"role": "user", "content": "Go."}


def chat(system, steps, thought, arguments):
    call = {"id": "c", "type": "function", "function": {"name": "write", "arguments": arguments}}
    step = [
        {"role": "assistant", "reasoning_content": thought, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "Done."},
    ]
    return {
        "messages": [{"role": "system", "content": system}, QUESTION, *step * steps],
        "tools": [{"type": "function", "function": {"name": "write", "parameters": SCHEMA}}],
        "stream_options": {"include_usage": True},
    }


def responses(system, steps, thought, arguments):
    step = [
        *([{"type": "reasoning", "content": [{"text": thought}]}] if thought else []),
        {"type": "function_call", "call_id": "c", "name": "write", "arguments": arguments},
        {"type": "function_call_output", "call_id": "c", "output": "Done."},
    ]
    tools = [{"type": "function", "name": "write", "parameters": SCHEMA}]
    return {"instructions": system, "input": [QUESTION, *step * steps], "tools": tools}


def messages(system, steps, thought, arguments):
    call = {"type": "tool_use", "id": "c", "name": "write", "input": json.loads(arguments)}
    thinking = [{"type": "thinking", "thinking": thought}] if thought else []
    result = {"type": "tool_result", "tool_use_id": "c", "content": "Done."}
    step = [
        {"role": "assistant", "content": [*thinking, call]},
        {"role": "user", "content": [result]},
    ]
    tools = [{"name": "write", "input_schema": SCHEMA}]
    history = [QUESTION, *step * steps]
    return {"system": system, "messages": history, "tools": tools, "max_tokens": 500}


APIS = {"/v1/chat/completions": chat, "/v1/responses": responses, "/v1/messages": messages}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tiny.save_llama(tmp_path_factory.mktemp("agent"), max_position_embeddings=2048)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with serving(folder, state_dir=tmp_path_factory.mktemp("state"), threads=1) as server:
        yield server


@pytest.fixture(params=APIS)
def ask(request, server):
    """Gives the prompt's tokens, and how many were cached. A tool loop's later turns stream."""

    def ask(steps, system=RULES, thought=THOUGHT, arguments=None):
        arguments = arguments or json.dumps(ARGUMENTS, ensure_ascii=False)
        body = APIS[request.param](system, steps, thought, arguments)
        body |= {"cache_salt": request.node.name, "stream": steps > 1}
        with saying(server, REPLY):
            text = server.http.post(request.param, json=body).text
        last = [line for line in text.splitlines() if '"usage":' in line][-1]
        reply = json.loads(last.removeprefix("data: "))
        usage = reply.get("response", reply)["usage"]
        if request.param == "/v1/messages":
            cached = usage["cache_read_input_tokens"]
            return usage["input_tokens"] + cached, cached
        name = "prompt_tokens" if "prompt_tokens" in usage else "input_tokens"
        return usage[name], usage[f"{name}_details"]["cached_tokens"]

    return ask


def count(server, text):
    return len(server._loaded.encode(text, add_special_tokens=False))


def test_a_call_is_reused_however_its_arguments_come_back(ask, server):
    prompt, cached = ask(0)
    assert cached == 0
    for steps, style in enumerate(({"sort_keys": True, "indent": 2}, {"separators": ",:"}), 1):
        computed = prompt + count(server, REPLY)
        prompt, cached = ask(steps, arguments=json.dumps(ARGUMENTS, **style))
        assert computed - BLOCK_TOKENS <= cached < prompt


def test_dropped_reasoning_costs_only_the_last_reply(ask):
    earlier, _ = ask(0)
    for steps in (1, 2):
        prompt, cached = ask(steps, thought=None)
        assert abs(cached - earlier) <= BLOCK_TOKENS
        earlier = prompt


def test_a_changing_line_costs_only_what_follows_it(ask, server):
    first, second = (f"{RULES}\nIt is {time}." for time in ("09:59", "10:00"))
    ask(1, system=first)
    _, at_the_top = ask(1, system=f"It is 10:00.\n{RULES}")
    _, at_the_end = ask(1, system=second)
    kept = count(server, f"{RULES}\nIt is ")
    assert abs(at_the_end - at_the_top - kept) <= BLOCK_TOKENS
