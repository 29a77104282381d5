"""Calls in several formats, from a model's tokens to a client; and strict tools."""

import json
import shutil
from contextlib import suppress
from typing import NamedTuple

import pytest

import tiny
from replies import FORMATS, decoded, offer_of, parsed, parsed_at_every_split
from serving import MODEL, reply_to, saying, serving
from warmline import LLM, SamplingParams
from warmline.inputs.call_format import CallFormat

SEAT = {"type": "object", "properties": {"row": {"type": "integer"}}, "required": ["row"]}
BOOK = {
    "type": "object",
    "properties": {
        "zip": {"type": "string"},
        "note": {"type": "string"},
        "paid": {"type": "boolean"},
        "price": {"type": "number"},
        "seats": {"type": "array", "items": SEAT},
        "coach": {"$ref": "#/$defs/coach"},
        "via": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    },
    "required": ["zip", "paid"],
    "$defs": {"coach": {"type": "string", "enum": ["1", "2"]}},
}
FUNCTIONS = {"book": {"name": "book", "parameters": BOOK}, "now": {"name": "now"}}
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS.values()]
NOTE = ' a, b: {"c"} <é>\n\\n'
BOOKED = {
    "zip": "10",
    "note": NOTE,
    "paid": True,
    "price": -1.5,
    "seats": [{"row": 1}, {"row": 2}],
    "coach": "2",
    "via": None,
}
CALLS = [("book", BOOKED), ("now", {})]
CHANNEL = "<|channel>thought\nWhich train?\n<channel|>"


class Case(NamedTuple):
    format: CallFormat
    sign: str
    calls: str  # CALLS, as the model writes them
    thought: str = ""


def qwen_call(name, **values):
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


CASES = {
    "qwen": Case(
        FORMATS["qwen3_coder"],
        "<tool_call> <function=",
        qwen_call("book", **BOOKED | {"seats": json.dumps(BOOKED["seats"])})
        + "\n"
        + qwen_call("now"),
    ),
    "gemma": Case(
        FORMATS["gemma4"],
        "<|tool_call> <|channel> <channel|>",
        (
            f"<|tool_call>call:book{{coach:`2`,note:`{NOTE}`,paid:true,price:-1.5,"
            "seats:[{row:1},{row:2}],via:null,zip:`10`}<tool_call|>"
            "<|tool_call>call:now{}<tool_call|>"
        ).replace("`", '<|"|>'),
        CHANNEL,
    ),
    "phi": Case(
        FORMATS["phi4_mini_json"],
        "<|/tool|>",
        "<|tool_call|>"
        + json.dumps([{"name": n, "arguments": a} for n, a in CALLS], ensure_ascii=False)
        + "<|/tool_call|>",
    ),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_parallel_calls_keep_their_types_at_every_split(case):
    offer = offer_of(case.format, FUNCTIONS.values())
    parts = parsed_at_every_split(f"So <\n{case.calls}\nDone", offer)
    assert decoded(parts) == [("text", "So <"), *CALLS, ("text", "Done")]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_reply_that_is_cut_anywhere_has_no_markup_and_no_false_call(case):
    offer = offer_of(case.format, FUNCTIONS.values(), is_forced=True)
    for end in range(1, len(case.calls), 3):
        parts = parsed([case.calls[:end]], offer, finish_reason="length")
        assert parts == parsed(case.calls[:end], offer, finish_reason="length")
        for (name, text), call in zip(parts, CALLS, strict=False):
            assert name == call[0]
            with suppress(ValueError):  # unterminated, so that no client runs it
                assert json.loads(text) == call[1]


SPECIAL_TOKENS = {
    "<tool_call>": ["<tool_call>", "</tool_call>"],
    "<function=": ["<tool_call>", "</tool_call>"],
    "ipython": ["<|python_tag|>"],
    "[TOOL_CALLS]": ["[TOOL_CALLS]"],
    "[ARGS]": ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
    "<|tool_call>": ["<|tool_call>", "<tool_call|>", '<|"|>'],
    "<|/tool|>": ["<|tool_call|>", "<|/tool_call|>"],
}


def teach(folder, sign, is_special):
    """Makes it a model with the format that `sign` stands for."""
    template = f"{tiny.TEMPLATE}{{# tools {sign} #}}"
    (folder / "chat_template.jinja").write_text(template)
    tiny.edit_json(folder / "config.json", max_position_embeddings=2048)
    tiny.add_tokens(folder, SPECIAL_TOKENS.get(sign.split()[0], []) if is_special else [])


@pytest.fixture(
    scope="module",
    params=[(name, kind) for name in CASES for kind in ("special", "text")],
    ids="-".join,
)
def served(request, llama, tmp_path_factory):
    name, kind = request.param
    case, folder = CASES[name], shutil.copytree(llama, tmp_path_factory.mktemp(name) / "model")
    teach(folder, case.sign, is_special=kind == "special")
    with serving(folder) as host:
        yield host, case


def ask(host, **fields):
    messages = [{"role": "user", "content": "Hi"}]
    fields = {"max_tokens": 600, "temperature": 0, "tools": TOOLS} | fields
    return host.openai.chat.completions.create(model=MODEL, messages=messages, **fields)


def calls_of(choice):
    return [(c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls]


@pytest.mark.parametrize(("mode", "strict"), [("auto", False), ("auto", True), ("required", False)])
def test_a_format_accepts_its_own_calls(served, mode, strict):
    host, case = served
    tools = [{"type": "function", "function": f | {"strict": strict}} for f in FUNCTIONS.values()]
    fields = {"tools": tools, "tool_choice": mode}
    with saying(host, case.thought + case.calls):
        (choice,) = ask(host, **fields).choices
        (single,) = ask(host, **fields, parallel_tool_calls=False).choices
    assert (calls_of(choice), calls_of(single)) == (CALLS, CALLS[:1])
    assert (choice.finish_reason, choice.message.content or "") == ("tool_calls", "")
    reasoning = choice.message.to_dict().get("reasoning_content", "")
    assert reasoning == (case.thought and "Which train?")


@pytest.mark.parametrize("required", [["unit"], []])
def test_a_required_call_keeps_to_its_schema(served, required):
    host, case = served
    fields = {"ok": {"type": "boolean"}, "unit": {"type": "string", "enum": ["m", "ft"]}}
    parameters = {"type": "object", "properties": fields, "required": required}
    tools = [{"type": "function", "function": {"name": "size", "parameters": parameters}}]
    forced = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    with saying(host, f"{case.thought}No"):
        ((name, arguments),) = calls_of(ask(host, **forced).choices[0])
    assert name == "size"
    assert arguments.keys() >= set(required)
    assert arguments.pop("unit", "m") in ("m", "ft")
    assert arguments in ({}, {"ok": True}, {"ok": False})


def test_a_call_cut_off_by_the_cap_says_so(served):
    host, case = served
    begun = case.calls[: case.calls.index("a, b") + 4]
    cap = len(host._loaded.encode(begun, add_special_tokens=False))
    with saying(host, case.calls):
        (whole,) = ask(host, max_tokens=cap).choices
        chunks = [chunk.choices[0] for chunk in ask(host, max_tokens=cap, stream=True)]
    (call,) = whole.message.tool_calls
    pieces = [c.function.arguments or "" for chunk in chunks for c in chunk.delta.tool_calls or ()]
    assert whole.finish_reason == chunks[-1].finish_reason == "length"
    assert (call.function.name, call.function.arguments) == ("book", "".join(pieces))
    assert "a, b" in call.function.arguments


# By their templates' signs: a call of `size`, with the unit left open.
SIZE_CALLS = {
    "<tool_call>": '<tool_call>\n{"name": "size", "arguments": {"unit": "UNIT"}}\n</tool_call>',
    "ipython": '{"name": "size", "parameters": {"unit": "UNIT"}}',
    "ipython <|python_tag|>": '<|python_tag|>{"name": "size", "parameters": {"unit": "UNIT"}}',
    "[TOOL_CALLS]": '[TOOL_CALLS][{"name": "size", "arguments": {"unit": "UNIT"}}]',
    "[ARGS]": '[TOOL_CALLS]size[ARGS]{"unit": "UNIT"}',
    "<function=": qwen_call("size", unit="UNIT"),
    "<|tool_call>": '<|tool_call>call:size{unit:<|"|>UNIT<|"|>}<tool_call|>',
    "<|/tool|>": '<|tool_call|>[{"name": "size", "arguments": {"unit": "UNIT"}}]<|/tool_call|>',
}


@pytest.mark.parametrize("is_special", [False, True])
@pytest.mark.parametrize("sign", SIZE_CALLS)
def test_a_strict_tool_binds_its_calls_and_leaves_text_free(folder, sign, is_special):
    teach(folder, sign, is_special)
    unit = {"type": "string", "enum": ["m"]}
    parameters = {"type": "object", "properties": {"unit": unit}, "required": ["unit"]}

    def parts(text, strict=True, **fields):
        tools = [{"name": "size", "parameters": parameters, "strict": strict}]
        with saying(llm, text):
            reply = reply_to(llm, SamplingParams(max_tokens=200, seed=0), tools=tools, **fields)
        return [(p.name, json.loads(p.text)) if p.name else p.text for p in reply.parts]

    right, wrong = (SIZE_CALLS[sign].replace("UNIT", unit) for unit in ("m", "yd"))
    call, text = ("size", {"unit": "m"}), 'No need: <tool [a] {"b": 1}'
    with LLM(folder) as llm:
        assert parts(wrong, strict=False) == [("size", {"unit": "yd"})]
        assert parts(wrong, parallel_tool_calls=False) == parts(right) == [call]
        assert parts(text) == [text]
        if sign != "ipython":  # with no opener, a call is a whole reply
            assert parts(f"So {wrong}", parallel_tool_calls=False) == ["So", call]
