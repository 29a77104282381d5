"""The routes, through the real SDKs."""

import json
import re
import sqlite3
from contextlib import closing

import anthropic
import openai
import pydantic
import pytest

import tiny
from checks import RELEASED, greedy
from serving import MODEL, saying, serving
from warmline import LLM

ASKED = [{"role": "user", "content": "Hello " * 10}]
PARAMETERS = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
FUNCTION = {"name": "f", "description": "Does it.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
ANTHROPIC_TOOLS = [{"name": "f", "description": "Does it.", "input_schema": PARAMETERS}]
CALL = '<tool_call>{"name": "f", "arguments": {"ok": true}}</tool_call>'
FULL_REPLY = f"<think>hm</think>So{CALL}{CALL}"


class Answer(pydantic.BaseModel):
    ok: bool


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    folder = tiny.save_llama(tmp_path_factory.mktemp("thinker"), max_position_embeddings=2048)
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE + "{# </think> #}")
    return folder


@pytest.fixture(scope="module")
def server(thinker, tmp_path_factory):
    with serving(thinker, state_dir=tmp_path_factory.mktemp("state")) as server:
        yield server


def chat(server, messages=ASKED, **fields):
    fields = {"max_tokens": 20, "temperature": 0} | fields
    return server.openai.chat.completions.create(model=MODEL, messages=messages, **fields)


def prompt_of(server, **fields):
    tokens = server.http.post("/tokenize", json=fields).json()["tokens"]
    return server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]


def test_chat_equals_the_python_api_streamed_or_not(server, thinker):
    with LLM(thinker) as llm:
        (expected,) = llm.chat(ASKED, greedy(20, logprobs=2))
    (reply,) = expected.outputs
    fields = {
        "logprobs": True,
        "top_logprobs": 2,
        "stop": None,
        "extra_body": {"ignore_eos": True, "x": 1},
    }
    whole = chat(server, **fields)
    *chunks, last = chat(server, **fields, stream=True, stream_options={"include_usage": True})

    assert whole.choices[0].message.content == reply.text
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == reply.text
    entries = whole.choices[0].logprobs.content
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == entries
    assert sum(entry.logprob for entry in entries) == reply.cumulative_logprob
    assert {len(entry.top_logprobs) for entry in entries} == {2}
    assert bytes(b for entry in entries for b in entry.bytes).decode(errors="replace") == reply.text
    assert chunks[-1].choices[0].finish_reason == "length"
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (
        len(expected.prompt_token_ids),
        20,
    )
    assert last.usage.prompt_tokens_details.cached_tokens > 0
    assert (
        chat(server, extra_body={"cache_salt": "a"}).usage.prompt_tokens_details.cached_tokens == 0
    )


def test_chat_choices_and_the_newer_token_cap(server):
    result = chat(server, n=3, seed=0, temperature=1, max_completion_tokens=4)
    assert [choice.index for choice in result.choices] == [0, 1, 2]
    assert result.usage.completion_tokens == 12


def test_chat_reasoning_and_tool_calls(server):
    fields = {"model": MODEL, "messages": ASKED, "tools": TOOLS}
    with saying(server, FULL_REPLY), server.openai.chat.completions.stream(**fields) as stream:
        results = [stream.get_final_completion(), server.openai.chat.completions.create(**fields)]
    for result in results:
        message = result.choices[0].message
        assert (message.reasoning, message.reasoning_content, message.content) == ("hm", "hm", "So")
        assert [(c.function.name, c.function.arguments) for c in message.tool_calls] == [
            ("f", '{"ok": true}')
        ] * 2
        assert result.choices[0].finish_reason == "tool_calls"

    result = {
        "role": "tool",
        "tool_call_id": message.tool_calls[0].id,
        "content": [{"type": "text", "text": "42"}],
    }
    prompt = prompt_of(server, messages=[*ASKED, message.model_dump(), result], tools=TOOLS)
    assert all(
        part in prompt for part in ("Does it.", '"arguments": {"ok": true}', "of the call: 42")
    )


def test_each_api_caps_calls(server):
    bodies = {
        "/v1/chat/completions": {"messages": ASKED, "tools": TOOLS},
        "/v1/responses": {"input": ASKED, "tools": [{"type": "function", **FUNCTION}]},
        "/v1/messages": {"messages": ASKED, "tools": ANTHROPIC_TOOLS, "max_tokens": 300},
    }
    for path, body in bodies.items():
        with saying(server, f"{CALL}{CALL}"):
            for limit, calls in (({}, 2), ({"max_tool_calls": 1}, 1)):
                reply = server.http.post(path, json=body | limit).json()
                reply.pop("tools", None)
                assert json.dumps(reply).count('"name": "f"') == calls


def test_chat_counts_reasoning_tokens(server):
    with saying(server, "<think>hm</think>So"):
        usage = chat(server, max_tokens=50).usage
    assert 0 < usage.completion_tokens_details.reasoning_tokens < usage.completion_tokens


def test_chat_tool_choice(server):
    named = {"type": "function", "function": {"name": "f"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    with saying(server, "<think></think>"):
        for choice in ("required", named, allowed):
            result = chat(
                server, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, max_tokens=200
            )
            Answer.model_validate_json(result.choices[0].message.tool_calls[0].function.arguments)
    with saying(server, CALL):
        assert (
            not chat(server, tools=TOOLS, tool_choice="none", max_tokens=200)
            .choices[0]
            .message.tool_calls
        )
        cap = len(server._loaded.encode(CALL[:42]))
        (cut,) = chat(server, tools=TOOLS, max_tokens=cap).choices
    assert (cut.finish_reason, cut.message.tool_calls[0].function.name) == ("length", "f")


@pytest.mark.parametrize("strict", [False, True])
def test_strict_tools_by_each_api(server, prompts, strict):
    parameters = PARAMETERS | {"properties": {"ok": {"const": True}}}
    function = {"name": "f", "parameters": parameters, "strict": strict}
    fields = {"model": MODEL, "parallel_tool_calls": False}
    with saying(server, '<tool_call>\n{"name": "f", "arguments": {"ok": 7}}\n</tool_call>'):
        response = server.openai.responses.create(
            input="Hi", tools=[{"type": "function", **function}], **fields
        )
        message = server.anthropic.messages.create(
            model=MODEL,
            messages=ASKED,
            max_tokens=99,
            tools=[{"name": "f", "input_schema": parameters, "strict": strict}],
            tool_choice={"type": "auto", "disable_parallel_tool_use": True},
        )
        assert {"strict" in prompt for prompt in prompts} == {strict}
        completion = server.openai.chat.completions.create(
            messages=ASKED, tools=[{"type": "function", "function": function}], **fields
        )
    calls = (response.output[0], completion.choices[0].message.tool_calls[0].function)
    arguments = [message.content[0].input, *(json.loads(call.arguments) for call in calls)]
    assert arguments == [{"ok": True if strict else 7}] * 3


def test_structured_output_by_each_api(server):
    with saying(server, "<think>hm</think>"):
        parsed = server.openai.chat.completions.parse(
            model=MODEL, messages=ASKED, response_format=Answer
        )
        assert isinstance(parsed.choices[0].message.parsed, Answer)
        parsed = server.openai.responses.parse(model=MODEL, input="Hi", text_format=Answer)
        assert isinstance(parsed.output_parsed, Answer)
        parsed = server.anthropic.messages.parse(
            model=MODEL, messages=ASKED, max_tokens=99, output_format=Answer
        )
        assert isinstance(parsed.parsed_output, Answer)


def test_completions_as_lm_eval_uses_them(server):
    fields = {"model": MODEL, "echo": True, "logprobs": 1, "temperature": 0}
    body = fields | {
        "prompt": [[5, 200, 7], [9, 130]],
        "max_tokens": 1,
        "logit_bias": {tiny.EOS: 100},
    }
    first, second = server.http.post("/v1/completions", json=body).json()["choices"]
    assert (len(first["logprobs"]["tokens"]), second["index"]) == (4, 1)
    assert first["logprobs"]["token_logprobs"][0] is None
    assert first["logprobs"]["tokens"][-1] == "<|end|>"

    body = fields | {"prompt": "é and", "max_tokens": 30}
    logprobs = server.http.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]
    for own, top in list(zip(logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True))[
        -10:
    ]:
        assert own == max(top.values())
    result = server.openai.completions.create(model=MODEL, prompt="é and", echo=True, max_tokens=0)
    assert (result.choices[0].text, result.usage.completion_tokens) == ("é and", 0)


def test_completions_streamed(server):
    body = {"prompt": ["a", "b"], "n": 2, "seed": 1}
    whole = server.openai.completions.create(model=MODEL, **body)
    options = {"include_usage": True, "continuous_usage_stats": True}
    lines = server.http.post(
        "/v1/completions", json=body | {"stream": True, "stream_options": options}
    ).text
    *events, done = (line.removeprefix("data: ") for line in lines.split("\n\n") if line)
    chunks, texts = [*map(json.loads, events)], [""] * 4
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        texts[choice["index"]] += choice["text"]
    assert (texts, done) == ([choice.text for choice in whole.choices], "[DONE]")
    assert all(chunk["usage"] for chunk in chunks)
    assert chunks[-1]["usage"]["total_tokens"] == whole.usage.total_tokens


def test_responses_continue_without_instructions_and_branch(server):
    responses, fields = (
        server.openai.responses,
        {"model": MODEL, "max_output_tokens": 16, "temperature": 0},
    )
    parent = responses.create(input="Hello " * 10, instructions="Rules " * 30, **fields)
    assert (parent.status, parent.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert responses.retrieve(parent.id) == parent

    children = [
        responses.create(input=text, previous_response_id=parent.id, **fields) for text in "ABA"
    ]
    assert children[0].output_text == children[2].output_text
    assert (
        children[0].usage.input_tokens == children[2].usage.input_tokens < parent.usage.input_tokens
    )
    responses.delete(parent.id)
    assert responses.create(input="C", previous_response_id=children[0].id, **fields).output_text
    for missing in (parent.id, responses.create(input="x", store=False, **fields).id):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(missing)


def test_a_response_stored_in_format_1_is_read_and_continued(llama, state):
    with closing(sqlite3.connect(state / "sessions.sqlite")) as database:
        for name in ("sessions_v1.sql", "responses_v1.sql"):
            database.executescript((RELEASED / name).read_text("utf-8"))
    said = [{"role": "user", "content": "Héllo"}, {"role": "assistant", "content": "Hi."}]
    fields = {"model": MODEL, "max_output_tokens": 16, "temperature": 0}
    with serving(llama, state_dir=state) as server:
        responses = server.openai.responses
        assert responses.retrieve("resp_905a").output_text == "Hi."
        child = responses.create(input=ASKED, previous_response_id="resp_905a", **fields)
        whole = responses.create(input=[*said, *ASKED], **fields)
    assert child.output_text == whole.output_text
    assert child.usage.input_tokens == whole.usage.input_tokens


def test_responses_stream_tools_in_a_namespace(server, caplog):
    function = {"type": "function", "strict": False, **FUNCTION}
    tools = [
        {"type": "web_search"},
        {"type": "namespace", "name": "n", "description": "", "tools": [function]},
    ]
    with (
        saying(server, FULL_REPLY.replace('"f"', '"n.f"')),
        server.openai.responses.stream(model=MODEL, input="Hi", tools=tools) as stream,
    ):
        events, response = list(stream), stream.get_final_response()
    assert "web_search" in caplog.text
    assert [event.sequence_number for event in events] == list(range(len(events)))
    thought, _, call, _ = response.output
    assert (thought.content[0].text, response.output_text) == ("hm", "So")
    assert (call.namespace, call.name, call.arguments) == ("n", "f", '{"ok": true}')
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "42"}
    fields = {"model": MODEL, "tools": tools, "max_output_tokens": 1}
    stored = server.openai.responses.create(
        input=[result], previous_response_id=response.id, **fields
    )
    items = [
        {"role": "user", "content": "Hi"},
        *(item.to_dict() for item in response.output),
        result,
    ]
    assert (
        server.openai.responses.create(input=items, **fields).usage.input_tokens
        == stored.usage.input_tokens
    )


def test_anthropic_blocks_streamed_or_not(server):
    fields = {"model": MODEL, "messages": ASKED, "tools": ANTHROPIC_TOOLS}
    with (
        saying(server, FULL_REPLY),
        server.anthropic.messages.stream(max_tokens=300, **fields) as stream,
    ):
        results = [
            stream.get_final_message(),
            server.anthropic.messages.create(max_tokens=300, **fields),
        ]
    counted = server.anthropic.messages.count_tokens(**fields).input_tokens
    for message in results:
        thought, text, call, _ = message.content
        assert (thought.thinking, text.text, call.name, call.input) == (
            "hm",
            "So",
            "f",
            {"ok": True},
        )
        usage = message.usage
        assert (
            usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens
            == counted
        )
        assert message.stop_reason == "tool_use"
        assert thought.signature  # without one, clients don't send it back as thinking

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "42"}
    later = [
        *ASKED,
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": [result]},
    ]
    assert (
        server.anthropic.messages.count_tokens(**fields | {"messages": later}).input_tokens
        > counted
    )


def test_anthropic_caching_stops_and_prefill(server):
    def ask(nonce, **more):
        header = {"type": "text", "text": f"x-anthropic-billing-header: cch={nonce};"}
        system = [header, {"type": "text", "text": "Rules " * 20, **more}]
        return server.anthropic.messages.create(
            model=MODEL, messages=ASKED, system=system, max_tokens=2
        )

    ask(1)
    assert ask(22, cache_control={"type": "ephemeral"}).usage.input_tokens <= 16
    begun = [*ASKED, {"role": "assistant", "content": "It is"}]
    assert prompt_of(server, messages=begun, continue_final_message=True).endswith(
        "assistant\nIt is"
    )
    with saying(server, " the sea. END"):
        message = server.anthropic.messages.create(
            model=MODEL, messages=begun, max_tokens=50, stop_sequences=["END"]
        )
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
        " the sea. ",
        "stop_sequence",
        "END",
    )


def test_sessions(server):
    http = server.http
    assert http.post("/v1/sessions", json={"id": "../x", "system": "S"}).status_code == 200
    assert http.post("/v1/sessions", json={"id": "../x"}).status_code == 409
    path = "/v1/sessions/..%2Fx"
    first = chat(server, extra_body={"session_id": "../x"})
    chat(server, [{"role": "user", "content": "Give this chat a title."}])
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *_, second = chat(server, extra_body={"session_id": "../x"}, **options)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 16

    stored = http.get(path).json()
    assert len(stored["messages"]) == 5
    fork = http.post(f"{path}/fork").json()
    assert len(http.post(f"{path}/rewind").json()["messages"]) == 3
    assert (
        http.post("/v1/sessions", json=stored | {"id": "copy"}).json()["history"] == fork["history"]
    )
    assert http.delete(path).json()["deleted"]
    assert {session["id"] for session in http.get("/v1/sessions").json()["data"]} == {
        "copy",
        fork["id"],
    }
    with pytest.raises(openai.NotFoundError):
        chat(server, extra_body={"session_id": "../x"})


def test_information(server):
    assert [model.id for model in server.openai.models.list()] == [MODEL]
    assert server.http.get("/health").status_code == 200
    info = server.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"][:6]) == ("<|end|>", "{% for")
    assert prompt_of(server, prompt="Héllo") == "Héllo"

    def generated():
        line = f'vllm:generation_tokens_total{{model_name="{MODEL}"}} '
        return float(server.http.get("/metrics").text.split(line)[1].split()[0])

    before = generated()
    assert chat(server).usage.completion_tokens == generated() - before


def test_errors_as_the_sdks_read_them(server):
    long = [{"role": "user", "content": "é " * 3000}]
    with pytest.raises(openai.BadRequestError, match=r"\d tokens.*2,048") as caught:
        chat(server, long, stream=True)
    assert caught.value.code == "context_length_exceeded"
    assert chat(server, [*long, *ASKED], extra_body={"truncation": "auto"}).dropped_messages == 1
    with pytest.raises(openai.NotFoundError) as caught:
        server.openai.completions.create(model="other", prompt="a")
    assert caught.value.code == "model_not_found"
    with pytest.raises(anthropic.BadRequestError) as caught:
        server.anthropic.messages.create(model=MODEL, messages=long, max_tokens=1)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == (
        "error",
        "invalid_request_error",
    )


def test_a_failure_in_mid_stream_reaches_each_client(server, monkeypatch):
    monkeypatch.setattr(server._loaded.engine.backend, "submit", lambda step: 1 / 0)
    with pytest.raises(openai.APIError, match="step failed"):
        list(chat(server, stream=True))
    with pytest.raises(anthropic.APIError, match="step failed"):
        list(
            server.anthropic.messages.create(model=MODEL, messages=ASKED, max_tokens=1, stream=True)
        )
    *_, last = server.openai.responses.create(model=MODEL, input="a", stream=True)
    assert last.type == "response.failed"


@pytest.fixture
def prompts(server, monkeypatch):
    """Each prompt's text, then the thoughts and variables that the tiny template leaves out."""
    template, texts = server._loaded.template, []
    render = template.render

    def recorded(messages, **options):
        text = render(messages, **options)
        thoughts = [m["reasoning_content"] for m in messages if "reasoning_content" in m]
        if "variables" in options:  # the samples that a reply's format is learned from have none
            texts.append(f"{text} {thoughts} {options['variables']}")
        return text

    monkeypatch.setattr(template, "render", recorded)
    return texts


def test_an_earlier_refusal_is_part_of_the_conversation(server, prompts):
    for refusal in ({"refusal": "No."}, {"content": [{"type": "refusal", "refusal": "No."}]}):
        messages = [*ASKED, {"role": "assistant", **refusal}, *ASKED]
        chat(server, messages, max_tokens=1, function_call="auto")
    server.openai.responses.create(model=MODEL, input=messages, max_output_tokens=1)
    assert ["assistant\nNo.<|end|>" in prompt for prompt in prompts] == [True] * 3


def test_a_top_p_of_zero_is_greedy(server):
    expected, fields = chat(server).choices[0].message.content, {"temperature": 1, "top_p": 0}
    assert chat(server, **fields).choices[0].message.content == expected
    response = server.openai.responses.create(
        model=MODEL, input=ASKED, max_output_tokens=20, **fields
    )
    message = server.anthropic.messages.create(
        model=MODEL, messages=ASKED, max_tokens=20, extra_body=fields
    )
    assert response.output_text == message.content[0].text == expected


def test_responses_take_references_to_stored_items(server, prompts):
    responses, tools = server.openai.responses, [{"type": "function", "strict": False, **FUNCTION}]
    with saying(server, f"<think>hm</think>So{CALL}"):
        first = responses.create(model=MODEL, input="Hi", tools=tools)

    def ask(items):
        responses.create(model=MODEL, input=[*ASKED, *items], tools=tools, max_output_tokens=1)
        return prompts[-1]

    references = [{"id": item.id} for item in first.output]
    references[0]["type"] = "item_reference"
    assert ask(references) == ask(first.output)
    with pytest.raises(openai.BadRequestError, match="twice"):
        ask(references * 2)
    with pytest.raises(openai.BadRequestError, match="stream is not supported"):
        responses.retrieve(first.id, stream=True)
    assert responses.create(model=MODEL, previous_response_id=first.id, max_output_tokens=1).usage
    responses.delete(first.id)
    with pytest.raises(openai.NotFoundError, match=first.output[0].id):
        ask(references)


def test_anthropic_requests_reach_the_template_whole(server, prompts):
    source = {"type": "text", "media_type": "text/plain", "data": "Body"}
    document = {"type": "document", "title": "Title", "source": source}
    found = {
        "type": "search_result",
        "title": "Hit",
        "source": "url",
        "content": [{"type": "text", "text": "Text"}],
    }
    content = [found, {"type": "tool_reference", "tool_name": "f"}]
    result = {"type": "tool_result", "tool_use_id": "a", "status": "failed", "content": content}
    server.anthropic.messages.count_tokens(
        model=MODEL,
        messages=[{"role": "user", "content": part} for part in ([document], "Why?", [result])],
        tools=[ANTHROPIC_TOOLS[0] | {"input_examples": [{"ok": False}]}],
        output_config={"effort": "low"},
    )
    for part in ("Title\nBody\nWhy?", "Error: Hit\nurl\nText\nf", "Example: ", "effort': 'low'"):
        assert part in prompts[-1]


def test_anthropic_gives_no_part_of_a_cut_calls_input(server):
    fields = {"model": MODEL, "messages": ASKED, "tools": ANTHROPIC_TOOLS, "max_tokens": 100}
    with (
        saying(server, CALL.replace("true", f'true, "more": "{"~" * 100}"')),
        server.anthropic.messages.stream(**fields) as stream,
    ):
        results = [stream.get_final_message(), server.anthropic.messages.create(**fields)]
    assert [(r.content[0].input, r.stop_reason) for r in results] == [({}, "max_tokens")] * 2


def test_anthropic_omitted_thinking_comes_back_in_its_signature(server, prompts):
    messages, thinking = server.anthropic.messages, {"type": "adaptive", "display": "omitted"}
    fields = {"model": MODEL, "messages": ASKED, "max_tokens": 50, "thinking": thinking}
    with saying(server, "<think>hm</think>So"), messages.stream(**fields) as stream:
        results = [stream.get_final_message(), messages.create(**fields)]
    for message in results:
        assert (message.content[0].thinking, message.content[1].text) == ("", "So")
        later = [*ASKED, {"role": "assistant", "content": message.content}, *ASKED]
        messages.count_tokens(model=MODEL, messages=later)
        assert "['hm']" in prompts[-1]


def test_anthropic_lists_models_in_pages(server, monkeypatch):
    monkeypatch.setattr(server._loaded.adapters, "by_name", {"a": None, "b": None})
    models = server.anthropic.models
    assert len(models.list(limit=2).data) == 2
    assert [model.id for model in models.list(limit=2)] == [MODEL, "a", "b"]
    assert [model.id for model in models.list(limit=1, before_id="b")] == ["a", MODEL]
    assert models.retrieve(MODEL).max_input_tokens == 2048


def said(role="user", **fields):
    return {"messages": [{"role": role, **fields}]}


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        ("chat/completions", said("assistant", audio={"id": "a"}), "audio"),
        ("responses", {"input": None}, "give input"),
        ("responses", {"input": [{"type": "web_search_call"}]}, "^input.0.type.*web_search_call"),
        ("responses", {"include": ["message.output_text.logprobs"]}, "include"),
        ("responses", {"reasoning": {"context": "all_turns"}}, "context"),
        ("responses", {"prompt_cache_options": {"prewarm": True}}, "prewarm"),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ("messages", {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact"),
        ("messages", {"thread": {"type": "create"}}, "thread"),
        (
            "messages",
            said(content=[{"type": "image", "source": {"type": "url"}}]),
            "images need a url",
        ),
        (
            "messages",
            said(content=[{"type": "document", "citations": {"enabled": True}}]),
            "citations",
        ),
        ("messages", said(content=[{"type": "thinking", "signature": "warmline:é"}]), "signature"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name(server, route, fields, cause):
    body = {"messages": ASKED, "input": "Hi", "max_tokens": 1} | fields
    response = server.http.post(f"/v1/{route}", json=body)
    assert response.status_code == 400
    assert re.search(cause, response.json()["error"]["message"])
