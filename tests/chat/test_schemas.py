"""Schemas as pydantic and zod write them, as a reply's format and as a strict tool's."""

import datetime as dt
import json
from decimal import Decimal
from enum import Enum
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID

import pydantic
import pytest
from pydantic import BaseModel, Field

import tiny
from replies import FORMATS, NO_THINKING, Walker, decoded, offer_of, parsed
from serving import reply_to, saying
from warmline import LLM, InputError, SamplingParams, StructuredOutputsParams
from warmline.chat.calls.writer import write_calls
from warmline.chat.grammar.reply import reply_grammar
from warmline.inputs.grammar import Grammar


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]
    pups: list["Dog"] = []


PYDANTIC = {
    "set": (set[str], {"a"}),
    "path": (Path, Path("/tmp/a b")),
    "uuid4": (pydantic.UUID4, UUID("123e4567-e89b-42d3-a456-426614174000")),
    "enum_keys": (dict[Colour, int], {Colour.BLUE: 1}),
    "mapping": (dict[str, list[float]], {"a b": [1.5]}),
    "url": (pydantic.HttpUrl, "https://example.com/a?b=c"),
    "decimal": (Decimal, Decimal("3.10")),
    "datetime": (dt.datetime, dt.datetime(2024, 2, 29, 12, tzinfo=dt.UTC)),
    "duration": (dt.timedelta, dt.timedelta(days=1, seconds=90)),
    "address": (IPv4Address, IPv4Address("192.0.2.1")),
    "bytes": (bytes, b"abc"),
    "tuple": (tuple[int, str], (1, "a")),
    "optional": (int | None, None),
    "bounded": (Annotated[float, Field(gt=0, le=1)], 0.5),
    "pattern": (Annotated[str, Field(pattern=r"^[\w-]+\.py$")], "a-b.py"),
    "tagged": (
        Annotated[Cat | Dog, Field(discriminator="kind")],
        Dog(kind="dog", pups=[Dog(kind="dog")]),
    ),
    "any": (Any, {"a": [None]}),
}
CASES = {}
for name, (annotation, value) in PYDANTIC.items():
    model = pydantic.create_model("Arguments", value=(annotation, ...))
    CASES[name] = model.model_json_schema(), model(value=value).model_dump(mode="json")
# What zod 4's toJSONSchema and zod-to-json-schema wrote, each with a value that fits.
for line in Path(__file__).with_name("zod_schemas.jsonl").read_text("utf-8").splitlines():
    case = json.loads(line)
    CASES[case["name"]] = case["schema"], {"value": case["value"]}


@pytest.mark.parametrize(("schema", "value"), CASES.values(), ids=CASES)
def test_a_schema_holds_a_reply_and_a_call(schema, value):
    grammar = Grammar.of(StructuredOutputsParams(json=schema))
    text, walker = json.dumps(value, ensure_ascii=False), Walker(grammar)
    assert (walker.allows(text), walker.allows("[]")) == (True, False)
    assert not (grammar.check and grammar.check(text))
    for name in ("hermes", "qwen3_coder", "gemma4", "pythonic"):
        function = {"name": "f", "parameters": schema, "strict": True}
        offer, text = (
            offer_of(FORMATS[name], [function]),
            write_calls(FORMATS[name], [("f", value)]),
        )
        assert Walker(reply_grammar(NO_THINKING, offer, None, {})).allows(text), name
        assert decoded(parsed([text], offer)) == [("f", value)], name


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "gemma4", "pythonic"])
@pytest.mark.parametrize("rule", [{"const": "K"}, {"pattern": "^[A-Z]$"}, {"maxLength": 2}])
def test_strictness_is_each_tools_own(name, rule):
    parameters = {"properties": {"unit": {"type": "string", **rule}}}
    odd = {"properties": {"unit": {"uniqueItems": True, "$ref": "#/missing"}}}
    functions = [
        {"name": "strict", "parameters": parameters, "strict": True},
        {"name": "loose", "parameters": odd},
    ]
    walker = Walker(reply_grammar(NO_THINKING, offer_of(FORMATS[name], functions), None, {}))
    calls = [("strict", "K"), ("strict", "kelvin"), ("loose", "kelvin")]
    texts = [write_calls(FORMATS[name], [(tool, {"unit": unit})]) for tool, unit in calls]
    assert [*map(walker.allows, texts)] == [True, False, True]


@pytest.mark.parametrize("text", [r'{"text": "M\u00fcnchen"}', r'{"a": "\ud83e\udd80\n"}'])
def test_any_escape_can_be_written(text):
    assert Walker(Grammar.of(StructuredOutputsParams(json_object=True))).allows(text)


def test_what_no_grammar_can_hold_is_checked_afterwards(folder):
    tiny.edit_json(folder / "config.json", max_position_embeddings=2048)
    schema, twice = CASES["set"][0], '{"value": ["a", "a"]}'
    params = SamplingParams(max_tokens=200, structured_outputs={"json": schema})
    tools = [{"name": "f", "parameters": schema, "strict": True}]
    call = f'<tool_call>\n{{"name": "f", "arguments": {twice}}}\n</tool_call>'
    with LLM(folder) as llm:
        with saying(llm, '{"value": ["a", "b"]}'):
            assert reply_to(llm, params).joined("text") == '{"value": ["a", "b"]}'
        with saying(llm, twice), pytest.raises(InputError, match="non-unique"):
            reply_to(llm, params)
        with saying(llm, call):
            reply = reply_to(llm, SamplingParams(max_tokens=200), tools=tools)
    assert (reply.calls, reply.joined("text")) == ([], call)
