"""What the parser makes of calls that are awkward, nearly right, or no calls at all."""

import json

import pytest

from replies import FORMATS, decoded, offer_of, parsed, parsed_at_every_split
from warmline.chat.calls.writer import write_calls
from warmline.inputs.named_formats import THINKING_FORMATS

THINKING = {name: named.format for named in THINKING_FORMATS for name in named.names}
ARGUMENTS = {
    "text": {"type": "string"},
    "digit": {"enum": ["1", "2"]},
    "version": {"allOf": [{"$ref": "#/$defs/version"}]},
    "count": {"anyOf": [{"type": "integer"}, {"const": "auto"}]},
    "price": {"type": "number"},
    "maybe": {"type": ["string", "null"]},
    "zip": {"type": "STRING"},
    "odd": {"properties": [], "required": None, "items": "string"},
    "rows": {"type": "array", "items": {"type": "string"}},
}
PARAMETERS = {"properties": ARGUMENTS, "$defs": {"version": {"type": "string"}}}
UNIT = {"properties": {"unit": {"const": "m"}}}
FUNCTIONS = [
    {"name": "run", "parameters": PARAMETERS},
    {"name": "now"},
    {"name": "size", "parameters": UNIT, "strict": True},
]


def read(name, text, thinking="none", **more):
    offer = offer_of(FORMATS[name], FUNCTIONS)
    return parsed_at_every_split(text, offer, THINKING[thinking], **more)


def qwen(key, word):
    return f"<function=run>\n<parameter={key}>\n{word}\n</parameter>\n</function>"


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize(
    "value",
    [
        'a } b " c </tool_call> d',
        "<a><parameter>x</parameter></a>",
        "\n  indented\\n\n",
        '["unclosed',
        "Open one with <parameter=x>.",
        "</think> ) ] <tool_call|> </arg_value> [TOOL_CALLS] ``` <|end|> 語🦀",
        "",
    ],
)
def test_a_value_stays_whole(format, value):
    calls = [("run", {"rows": [value], "text": value})]
    text, offer = write_calls(format, calls), offer_of(format, FUNCTIONS)
    assert decoded(parsed([text], offer)) == decoded(parsed(text, offer)) == calls


@pytest.mark.parametrize(
    ("key", "word", "value"),
    [
        ("digit", "1", "1"),
        ("version", "3.10", "3.10"),
        ("zip", "10115", "10115"),
        ("count", "5", 5),
        ("count", "auto", "auto"),
        ("text", "null", "null"),
        ("text", '{"a": 1}', '{"a": 1}'),
        ("text", '"quoted"', '"quoted"'),
        ("maybe", "None", None),
        ("price", "3.10", 3.1),
        ("rows", "['a']", ["a"]),
        *(("price", word, word) for word in ("NaN", "1e999", "[Infinity]", "about 3")),
    ],
)
def test_a_bare_word_gets_the_type_that_its_schema_accepts(key, word, value):
    ((_, text),) = parsed([qwen(key, word)], offer_of(FORMATS["qwen3_coder"], FUNCTIONS))
    assert text == json.dumps({key: value})


@pytest.mark.parametrize(
    ("format", "text", "value"),
    [
        ("qwen3_coder", qwen("text", "a"), "a"),
        ("qwen3_coder", '{"name": "run", "arguments": {"text": "a"}}', "a"),
        ("hermes", '```json\n{"name": "run", "arguments": {"text": "a"}}\n```', "a"),
        ("hermes", '<tool_call>{"name": "run", "arguments": {"text": "a\nb"}}', "a\nb"),
        ("hermes", '<tool_call>{"arguments": {"text": "a",}, "name": "run"}</tool_call>', "a"),
        ("hermes", '<tool_call>{"name": "run", "arguments": {"text": "a"}</tool_call>', "a"),
        ("hermes", r'<tool_call>{"name": "run", "arguments": "{\"text\": \"a\"}"}', "a"),
        ("hermes", "<tool_call>[{'name': 'run', 'arguments': {'text': '\\d'}}]</tool_call>", "\\d"),
        ("gemma4", '<|tool_call>call:run{text: "Paris, TX: US"}<tool_call|>', "Paris, TX: US"),
        ("llama3_json", '<|python_tag|>{"name": "run", "parameters": {"text": "a"}}', "a"),
        ("mistral", '[TOOL_CALLS]run[CALL_ID]abcdefghi[ARGS]{"text": "a"}', "a"),
        ("granite", '<|tool_call|>[{"arguments": {"text": "a"}, "name": "run"}]', "a"),
        ("granite", '<tool_call>[{"arguments": {"text": "a"}, "name": "run"}]', "a"),
    ],
)
def test_a_nearly_right_call_is_a_call(format, text, value):
    assert decoded(read(format, text)) == [("run", {"text": value})]


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("hermes", "<tool_call>no call"),
        ("hermes", '<tool_call>{"name": "other", "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "run", "arguments": {"text": "cu'),
        ("hermes", '<tool_call>{"name": "run", "arguments": {"count": 1</tool_call> b'),
        ("hermes", '<tool_call>{"name": "run", "text": "out of place"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "size", "arguments": {"unit": "yd"}}</tool_call>'),
        ("hermes", 'Write {"name": "now", "arguments": {}} to call it.'),
        ("hermes", '<tool_call>{"name": "run", "id": 7}</tool_call>'),
        ("hermes", '<tool_call>{"name": "run", "name": "now"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "run", "args": {"count": 1}, "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "run", "arguments": {"odd": {}}}, "count": 2}}'),
        ("hermes", r'<tool_call>{"name": "run", "arguments": {"text": "C:\Users\nina"}}'),
        ("hermes", r'<tool_call>{"name": "run", "arguments": {"text": "\bv\d+"}}'),
        ("mistral", '[TOOL_CALLS]run[ARGS]{"text": "print("}")"}'),
        ("pythonic", '[run(text="print("a")")]'),
        ("pythonic", '[run(text="print("a"), exit("b")")]'),
        ("lfm2", '<|tool_call_start|>[run(text="f("a", zip="b")")]<|tool_call_end|>'),
        ("olmo3", '<function_calls>run(text="print("a")\nx = 1")</function_calls>'),
        ("gemma4", '<|tool_call>call:run{text: "{"a": "b"}"}<tool_call|>'),
        ("qwen3_coder", qwen("text", "a\n<parameter=count>\n5")),
        (
            "qwen3_coder",
            qwen("text", "<p><parameter=x>1</parameter><parameter=y>2</parameter></p>"),
        ),
        ("llama3_json", '{"name": "Ada", "age": 3} ok'),
        ("gemma4", "<|tool_call>call:run{text: Paris, Texas: US}<tool_call|>"),
        ("qwen3_coder", "<function=run>\n<parameter=text>\nnever closed\n</function>"),
        ("qwen3_coder", qwen("text", "a\n</parameter>\n<parameter=text>\nb")),
        ("qwen3_coder", qwen("text", f"As in {qwen('price', 1)}\n{qwen('price', 2)} and so on")),
    ],
)
def test_what_is_not_a_call_stays_text(format, text):
    assert read(format, text) == [("text", text)]


@pytest.mark.parametrize("name", FORMATS)
def test_a_whole_call_outlasts_the_cap_and_the_text_after_it(name):
    text = write_calls(FORMATS[name], [("run", {"text": "a"})])
    assert decoded(read(name, text, finish_reason="length")) == [("run", {"text": "a"})]
    assert decoded(read(name, f'{text}\n"Done"')) == [("run", {"text": "a"}), ("text", '"Done"')]


def test_a_call_counts_in_a_thought_only_if_it_ends_the_turn():
    call = write_calls(FORMATS["hermes"], [("now", {})])
    assert read("hermes", f"<think>Hm.\n{call}", "qwen3") == [("reasoning", "Hm."), ("now", "{}")]
    assert read("hermes", f"<think>Hm.\n{call}\n</think>\n", "qwen3")[1:] == [("now", "{}")]
    parts = read("hermes", f"<think>Not {call}.</think>No", "qwen3")
    assert parts == [("reasoning", f"Not {call}."), ("text", "No")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", "<think>\nHm.\n</think>\n\nYes"),
        ("mistral", "[THINK]Hm.[/THINK]Yes"),
        ("gemma4", "<|channel>thought\nHm.\n<channel|>Yes"),
        ("granite", "<think>Hm.</think><response>Yes</response>"),
    ],
)
def test_a_thought_is_parted_from_the_answer(name, text):
    assert read("hermes", text, name) == [("reasoning", "Hm."), ("text", "Yes")]


def test_markup_that_the_cap_broke_off_is_not_text():
    assert read("hermes", 'So <tool_call>\n{"na', finish_reason="length") == [("text", "So ")]
    cut = '<tool_call>{"name": "run", "arguments": {"text": "cu'
    assert read("hermes", cut, finish_reason="length") == [("run", '{"text": "cu')]
