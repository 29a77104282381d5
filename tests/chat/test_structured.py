"""Grammars, tool calls and reasoning."""

import json
import re

import pytest
import transformers

import tiny
from checks import bits, greedy
from serving import reply_to, saying
from warmline import LLM, InputError, SamplingParams, StructuredOutputsParams
from warmline.chat.conversation import Chat
from warmline.chat.turn import Turn
from warmline.inputs import grammar

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 6}, "ok": {"type": "boolean"}},
    "required": ["city", "ok"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now"}},
]
ASKED = [{"role": "user", "content": "Hi"}]


def constrained(seed=0, **wanted):
    return SamplingParams(
        seed=seed, max_tokens=200, structured_outputs=StructuredOutputsParams(**wanted)
    )


@pytest.mark.parametrize(
    ("wanted", "pattern"),
    [
        ({"regex": r"\d{3}/[a-c]é"}, r"\d{3}/[a-c]é"),
        ({"choice": ["the sea", 'a "tide"', "🦀"]}, 'the sea|a "tide"|🦀'),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'root ::= "a" [0-9] "b"'}, r"a\db"),
        ({"json": json.dumps(SCHEMA)}, r'\{"city": ".*", "ok": (true|false)\}'),
    ],
)
def test_a_random_model_follows_each_kind_of_grammar(llm, wanted, pattern):
    for result in llm.generate(["a"] * 8, [constrained(seed, **wanted) for seed in range(8)]):
        assert re.fullmatch(pattern, result.outputs[0].text)
        assert result.outputs[0].finish_reason == "stop"


def test_whitespace_is_bounded_and_the_object_closes(smollm):
    bias = dict.fromkeys([*smollm._loaded.encode(" "), *smollm._loaded.encode("\n")], 100)
    params = SamplingParams(max_tokens=60, logit_bias=bias, structured_outputs={"json": SCHEMA})
    assert set(json.loads(smollm.chat(ASKED, params)[0].outputs[0].text)) == {"city", "ok"}


def test_an_object_may_have_hundreds_of_optional_properties(llm):
    properties = {f"key{number}": {"type": "boolean"} for number in range(520)}
    schema = SCHEMA | {"properties": properties, "required": ["key519"]}
    params = SamplingParams(seed=0, max_tokens=400, structured_outputs={"json": schema})
    reply = json.loads(llm.generate("a", params)[0].outputs[0].text)
    assert {"key519"} <= reply.keys() <= properties.keys()


def test_constrained_rows_in_a_batch_equal_those_alone(llm):
    params = [
        constrained(1, json=SCHEMA),
        greedy(50, logprobs=1),
        constrained(2, regex="[a-z ]{30}"),
    ]
    alone = [bits(llm.generate("a", each)[0]) for each in params]
    assert [*map(bits, llm.generate(["a"] * 3, params))] == alone


@pytest.mark.parametrize(
    "wanted",
    [
        {"regex": "("},
        {"json": "{"},
        {"json": {"type": "nothing"}},
        {"json": {"enum": ["x" * 300_000]}},
        {"grammar": "start: missing"},
        {"choice": []},
        {"regex": "a", "choice": ["a"]},
        {"shape": "round"},
    ],
)
def test_a_bad_grammar_is_refused(llm, wanted):
    with pytest.raises(InputError, match=r"grammar|structured_outputs"):
        llm.generate("a", SamplingParams(structured_outputs=wanted))


@pytest.mark.parametrize(
    "wanted",
    [
        {"grammar": "".join(f'r{i}: r{i + 1} "a"\n' for i in range(9000)) + "start: r0\nr9000:"},
        {"regex": "(?i)" + r"[\x00-\x{10ffff}]" * 12_000},
        {"grammar": "\n" * 200_000 + "x"},
    ],
    ids=["overflows the stack", "takes minutes to compile", "takes minutes to convert"],
)
def test_a_grammar_too_costly_to_compile_is_refused_and_the_next_is_not(llm, monkeypatch, wanted):
    with monkeypatch.context() as patch, pytest.raises(InputError, match="too much time or memory"):
        patch.setattr(grammar, "COMPILE_SECONDS", 0.2)
        llm.generate("a", constrained(**wanted))
    word = str(len(str(wanted)))  # a grammar that has not been tried yet
    assert llm.generate("a", constrained(regex=word))[0].outputs[0].text == word


def test_text_that_is_forced_without_end_runs_to_the_cap(llm):
    (reply,) = llm.generate("a", constrained(regex="[bc]a{1000000000}"))[0].outputs
    assert (set(reply.text[1:]), reply.finish_reason) == ({"a"}, "length")


def test_thousands_of_choices(llm):
    choices = [f"label {index}" for index in range(3000)]
    assert llm.generate("a", constrained(choice=choices))[0].outputs[0].text in choices
    assert llm.generate("a", constrained(choice=["", "a"]))[0].outputs[0].text in ("", "a")


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("begun", ["", "<think>"])
def test_reasoning_is_free_and_the_answer_is_not(folder, begun, special):
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE + begun + "{# </think> #}")
    tiny.add_tokens(folder, ["<think>", "</think>"] if special else [])
    with LLM(folder) as llm, saying(llm, ("" if begun else "<think>") + "any {words</think>more"):
        reply = reply_to(llm, constrained(json=SCHEMA))
    assert reply.joined("reasoning") == "any {words"
    assert set(json.loads(reply.joined("text"))) == {"city", "ok"}


@pytest.mark.parametrize(
    ("sign", "markers"),
    [
        ("", []),
        ("tools <tool_call>", []),
        ("tools <tool_call>", ["<tool_call>", "</tool_call>"]),
        ("tools ipython", ["<|python_tag|>"]),
        ("tools [TOOL_CALLS]", ["[TOOL_CALLS]"]),
        ("tools [TOOL_CALLS] [ARGS]", ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"]),
    ],
)
def test_a_forced_call_in_each_format(folder, sign, markers):
    (folder / "chat_template.jinja").write_text(f"{tiny.TEMPLATE}{{# {sign} #}}")
    tiny.edit_json(folder / "config.json", max_position_embeddings=2048)
    tiny.add_tokens(folder, markers)
    forced = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    with LLM(folder) as llm:
        for seed in range(3):
            params = SamplingParams(seed=seed, max_tokens=300)
            (call,) = reply_to(llm, params, **forced, allowed_tools=["weather"]).parts
            assert (call.name, set(json.loads(call.text))) == ("weather", {"city", "ok"})
        (call,) = reply_to(llm, params, **forced, allowed_tools=["now"]).parts
        assert (call.name, call.text) == ("now", "{}")


def test_a_system_message_stays_in_place(folder):
    messages = [
        {"role": role, "content": content}
        for role, content in (
            ("developer", "A"),
            ("user", "B"),
            ("assistant", "C"),
            ("system", "D"),
            ("user", "E"),
        )
    ]
    strict = (
        "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('no') }}{% endfor %}"
    )
    for prefix, expected in (("", "system\nD<|end|>"), (strict, "user\nD\n\nE<|end|>")):
        (folder / "chat_template.jinja").write_text(prefix + tiny.TEMPLATE)
        with LLM(folder) as llm:
            prompt = llm.chat(messages, greedy(1))[0].prompt
        assert prompt.startswith("<|start|>system\nA")
        assert f"C<|end|>\n<|start|>{expected}" in prompt


def test_tool_choice_binds_and_keeps_the_prompt(folder):
    call = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    tiny.edit_json(folder / "config.json", max_position_embeddings=2048)
    capped = SamplingParams(max_tokens=120, seed=0)
    with LLM(folder) as llm, saying(llm, f"{call}\n{call}"):

        def calls(params=capped, **fields):
            return len(reply_to(llm, params, tools=TOOLS, **fields).calls)

        assert calls() == calls(constrained(json=SCHEMA)) == calls(tool_choice="required") == 2
        assert calls(parallel_tool_calls=False) == 1
        assert calls(tool_choice="required", allowed_tools=["now"]) == 1
        assert calls(allowed_tools=["weather"]) == 0
        text = reply_to(llm, capped, tools=TOOLS, tool_choice="none").joined("text")
        assert (text[:10], "<tool_call>" in text) == ("<tool_call", False)
        chats = [Chat(messages=ASKED, tools=TOOLS, tool_choice=c) for c in ("auto", "none")]
        assert len({Turn(llm._loaded, chat, capped).request.prompt for chat in chats}) == 1


def test_a_begun_reply_is_rendered_as_in_transformers(folder):
    opening = "{% if add_generation_prompt %}<think>{% endif %}{# </think> #}"
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE + opening)
    messages = [*ASKED, {"role": "assistant", "content": "It is"}]
    expected = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, continue_final_message=True, tokenize=False
    )
    with LLM(folder) as llm:
        chat = Chat(messages=messages, continue_final_message=True)
        assert Turn(llm._loaded, chat, None).request.prompt == expected


def test_a_grammar_that_fails_in_mid_reply_loses_no_other_result(llm):
    endless = constrained(grammar='start: "ab" x\nx: x "c"')
    with pytest.raises(InputError, match="grammar") as caught:
        llm.generate(["a", "b"], [endless, greedy(300)])
    failed, finished = caught.value.outputs
    assert (failed, bits(finished)) == (None, bits(llm.generate("b", greedy(300))[0]))
