"""What clients of other servers send and expect, on every route."""

import json
import re

import pytest

import tiny
from serving import saying, serving

ASKED = [{"role": "user", "content": "Hi"}]
FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
# For each route: the field with its prompt, the one with its token cap, and its reply's text.
ROUTES = {
    "/v1/chat/completions": (
        "messages",
        "max_tokens",
        lambda reply: reply["choices"][0]["message"]["content"],
    ),
    "/v1/completions": ("prompt", "max_tokens", lambda reply: reply["choices"][0]["text"]),
    "/v1/responses": (
        "input",
        "max_output_tokens",
        lambda reply: reply["output"][-1]["content"][0]["text"],
    ),
    "/v1/messages": ("messages", "max_tokens", lambda reply: reply["content"][-1]["text"]),
    "/infill": ("input_prefix", "n_predict", lambda reply: reply["content"]),
}
CHATS = ["/v1/chat/completions", "/v1/responses", "/v1/messages"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tiny.save_llama(tmp_path_factory.mktemp("coder"))
    tiny.add_tokens(folder, FIM)
    tiny.edit_json(folder / "generation_config.json", max_new_tokens=5)
    switch = "{% if enable_thinking is false %}{{ raise_exception('thinking is off') }}{% endif %}"
    (folder / "chat_template.jinja").write_text(switch + tiny.TEMPLATE)
    with serving(folder, state_dir=tmp_path_factory.mktemp("state"), threads=1) as server:
        yield server


def post(server, path, text="Hi", cap=40, **fields):
    prompt, cap_field, _ = ROUTES[path]
    asked = [{"role": "user", "content": text}] if prompt == "messages" else text
    return server.http.post(path, json={prompt: asked, cap_field: cap} | fields)


def reply(server, path, **fields):
    response = post(server, path, **fields)
    assert response.is_success, response.text
    return ROUTES[path][2](response.json())


@pytest.mark.parametrize("path", ROUTES)
def test_llama_cpps_sampling_fields(server, path):
    assert len({reply(server, path, seed=-1) for _ in range(3)}) > 1
    assert len({reply(server, path, seed=1) for _ in range(2)}) == 1
    penalized = [
        reply(server, path, temperature=0, **{name: 0.2})
        for name in ("repeat_penalty", "repetition_penalty", "unknown")
    ]
    assert penalized[0] == penalized[1] != penalized[2]
    with saying(server, "~" * 30):
        assert reply(server, path, cap=-1) == "~" * 30
        assert reply(server, path, n_predict=3) == "~~~"


@pytest.mark.parametrize("path", ROUTES)
def test_llama_cpps_grammar_fields(server, path):
    schema = {"const": {"a": 1}}
    assert reply(server, path, grammar='root ::= "yes"') == "yes"
    assert json.loads(reply(server, path, json_schema=schema, grammar="")) == {"a": 1}
    format = {"type": "json_object", "schema": schema}
    formats = {"response_format": format, "text": "Hi", "output_format": format}
    if path != "/v1/responses":
        assert json.loads(reply(server, path, **formats)) == {"a": 1}
    assert "not both" in post(server, path, grammar='root ::= "a"', json_schema=schema).text


@pytest.mark.parametrize("path", CHATS[:2])
@pytest.mark.parametrize(("strict", "status"), [(True, 400), (None, 400), (False, 200)])
def test_only_a_schema_that_is_not_strict_lets_a_broken_rule_pass(server, path, strict, status):
    named = {"name": "a", "schema": {"type": "array", "uniqueItems": True}, "strict": strict}
    kind = {"type": "json_schema"}
    body = {"messages": ASKED, "response_format": kind | {"json_schema": named}, "max_tokens": 9}
    if path == "/v1/responses":
        body = {"input": "Hi", "text": {"format": kind | named}, "max_output_tokens": 9}
    with saying(server, "[1, 1]"):
        response = server.http.post(path, json=body)
    assert (response.status_code, "[1, 1]" in response.text) == (status, True)


@pytest.mark.parametrize("path", CHATS)
def test_enable_thinking_reaches_the_template_and_a_hint_passes(server, path):
    assert "thinking is off" in post(server, path, enable_thinking=False).text
    assert post(server, path, enable_thinking=True, verbosity="low").is_success


@pytest.mark.parametrize("path", ROUTES)
def test_an_overflow_has_the_words_that_clients_look_for(server, path):
    for text in ("é " * 600, "é " * 40_000):
        response = post(server, path, text)
        assert response.status_code == 400
        assert response.json()["error"]["message"].startswith("prompt is too long")


@pytest.mark.parametrize("path", CHATS)
def test_a_changing_billing_header_costs_no_cache_hit(server, path):
    for nonce in (1, 22):
        system = f"x-anthropic-billing-header: cch={nonce};\n{path} " + "Rules " * 20
        messages = [{"role": "system", "content": system}, *ASKED]
        usage = post(server, path, cap=1, messages=messages, input=messages).json()["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    assert details.get("cached_tokens", usage.get("cache_read_input_tokens")) > 64


@pytest.mark.parametrize("path", CHATS)
def test_truncation_says_how_many_messages_it_dropped(server, path):
    roles = ["user", "assistant"] * 12 + ["user"]
    messages = [{"role": role, "content": "Many words. " * 8} for role in roles]
    fields = {"cap": 1, "messages": messages, "input": messages}
    assert post(server, path, **fields).status_code == 400
    assert 0 < post(server, path, truncation="auto", **fields).json()["dropped_messages"] < 25


def test_calls_in_older_and_custom_forms_are_history_like_any_other(server):
    function = {"name": "f", "arguments": '{"input": "x"}'}
    custom = {"id": "c", "type": "custom", "custom": {"name": "f", "input": "x"}}
    result = {"role": "tool", "tool_call_id": "c", "content": "42"}
    histories = [
        [{"role": "assistant", "tool_calls": [{"id": "c", "function": function}]}, result],
        [{"role": "assistant", "tool_calls": [custom]}, result],
        [{"role": "assistant", "function_call": function}, {"role": "function", "content": "42"}],
    ]
    tokenized = [server.http.post("/tokenize", json={"messages": ASKED + h}) for h in histories]
    (count,) = {response.json()["count"] for response in tokenized}
    items = [
        {"type": "custom_tool_call", "call_id": "c", "name": "f", "input": "x"},
        {"type": "custom_tool_call_output", "call_id": "c", "output": "42"},
    ]
    assert server.openai.responses.input_tokens.count(input=ASKED + items).input_tokens == count


def test_a_wrong_path_is_told_the_nearest_route(server):
    assert server.http.get("/v1/models/").json() == server.http.get("/v1/models").json()
    for method, path, status, nearest in (
        ("POST", "/chat/completions", 404, "POST /v1/chat/completions"),
        ("POST", "/v1/v1/messages", 404, "POST /v1/messages"),
        ("GET", "/v1/completions", 405, "POST /v1/completions"),
    ):
        response = server.http.request(method, path)
        assert response.status_code == status
        assert re.search(f"{method} {path}.*{nearest}$", response.json()["error"]["message"])


def test_a_suffix_asks_for_the_middle(server):
    body = {"prompt": f"a = '{FIM[1]}'", "suffix": "\nb", "echo": True, "max_tokens": 20}
    with saying(server, f" + 1{FIM[0]} and on"):
        (choice,) = server.http.post("/v1/completions", json=body | {"logprobs": 0}).json()[
            "choices"
        ]
    assert choice["text"] == f"{FIM[0]}a = '{FIM[1]}'{FIM[1]}\nb{FIM[2]} + 1"
    assert choice["logprobs"]["tokens"].count(FIM[1]) == 1  # the one in the code stays text
    assert choice["finish_reason"] == "stop"


def test_infill_is_the_same_completion_in_llama_cpps_shape(server):
    fields = {"temperature": 0, "n_predict": 12, "ignore_eos": True}
    expected = reply(server, "/v1/completions", text="def f():\n" * 9, suffix="\ng", **fields)
    fields |= {"input_prefix": "def f():\n" * 8, "prompt": "def f():\n", "input_suffix": "\ng"}
    lines = server.http.post("/infill", json=fields | {"stream": True}).text.split("\n\n")[:-1]
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert "".join(chunk["content"] for chunk in chunks) == expected
    assert (chunks[-1]["stop"], chunks[-1]["stop_type"]) == (True, "limit")
    fields["response_fields"] = ["content", "timings/predicted_n", "tokens_cached", "no/such"]
    picked = server.http.post("/infill", json=fields).json()
    assert picked.pop("tokens_cached") > 16
    assert picked == {"content": expected, "timings/predicted_n": 12}
    with saying(server, "a\n    b\n\n  c\n    d"):
        assert reply(server, "/infill", n_indent=4) == "a\n    b\n\n  "


def test_a_model_without_fim_tokens_says_so(llama):
    with serving(llama, threads=1) as server:
        for path, fields in (("/infill", {}), ("/v1/completions", {"suffix": "b"})):
            response = post(server, path, **fields)
            assert (response.status_code, "no FIM tokens" in response.text) == (400, True)


def test_odd_histories_are_answered_under_a_template_as_strict_as_mistrals(folder):
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
        "{% if (m.role == 'user') != loop.index0 is even %}{{ raise_exception('alternate') }}"
        "{% endif %}{% endfor %}" + tiny.TEMPLATE
    )
    call = {"type": "tool_use", "id": "c", "name": "f", "input": {}}
    blocks = [{"type": "tool_result", "tool_use_id": "c"}, {"type": "text", "text": "And?"}]
    mixed = [{"role": "assistant", "content": [call]}, {"role": "user", "content": blocks}]
    null = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "null"}}]}
    with serving(folder, threads=1) as server:
        for path, more in (
            *((path, ASKED) for path in CHATS),
            (CHATS[2], mixed),
            (CHATS[0], [null]),
        ):
            response = post(server, path, cap=1, messages=ASKED + more, input=ASKED + more)
            assert response.is_success, response.text
