"""Gemma 4: call:name{key:value}, where keys are bare and a token of its own quotes strings."""

import json
import re
from itertools import takewhile
from typing import Any

from warmline.chat.formats.format import Messages, Schemas, ToolFormat, properties_of, required_of
from warmline.inputs.grammar import Spell, json_rule, quote
from warmline.inputs.model_json import read_model_json

_OPENER, _CLOSER, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_HEAD = re.compile(r"\s*call:(?P<name>[^{\s]+)\s*(?=\{)")
_BARE_KEY = re.compile(r'(?<=[{,])([^{}\[\],:"]+):')
_NONE = re.compile(r"(?<=[:,\[])None(?=[,\]}])")  # which its template writes


def _convert(text: str, schema: Any) -> dict[str, Any]:
    pieces = [
        json.dumps(piece) if index % 2 else _as_json(piece)
        for index, piece in enumerate(text.split(_QUOTE))
    ]
    try:
        return dict(read_model_json("".join(pieces)))
    except ValueError:
        return {"unfinished": text}


def _as_json(between_strings: str) -> str:
    keyed = _BARE_KEY.sub(lambda key: f"{quote(key[1].strip())}:", between_strings)
    return _NONE.sub("null", keyed)


def _value(schema: Any, spell: Spell) -> str:
    """Follows types, enums and required keys. What is beyond those may be any value."""
    kind = schema.get("type") if isinstance(schema, dict) else None
    if kind == "string" and isinstance(choices := schema.get("enum"), list):
        return f"{spell(_QUOTE)} ({' | '.join(quote(str(c)) for c in choices)}) {spell(_QUOTE)}"
    if kind in ("integer", "number", "boolean", "null"):
        return json_rule(schema)
    if kind == "array":
        item = schema.get("items")  # a list of lists would double the grammar at each depth
        is_flat = "array" not in json.dumps(item)
        return f'"[" {_listed(_value(item, spell) if is_flat else "value")} "]"'
    if kind == "object" and "properties" in schema:
        return f'"{{" {_fields(schema, spell)} "}}"'
    return kind if kind in ("string", "object") else "value"


def _fields(schema: Any, spell: Spell) -> str:
    """Sorted, as its template shows them, or the model would pass by those that come earlier."""
    properties, required = properties_of(schema), required_of(schema)
    rules = {
        name: f"{quote(name + ':')} {_value(properties[name], spell)}"
        for name in sorted(properties, key=str.lower)
    }
    if not required:
        # A list names each rule twice, which nested objects would do at each depth.
        is_flat = '"properties"' not in json.dumps(properties)
        loose = (f"{quote(name + ':')} value" for name in rules)
        return _listed(" | ".join(rules.values() if is_flat else loose)) if rules else ""
    first = next(name for name in rules if name in required)
    before = [f'({rules[name]} ",")?' for name in takewhile(lambda n: n != first, rules)]
    after = [
        f'("," {rules[name]}){"" if name in required else "?"}'
        for name in list(rules)[len(before) + 1 :]
    ]
    return " ".join([*before, rules[first], *after])


def _listed(item: str) -> str:
    return f'(({item}) ("," ({item}))*)?'


def _grammar(tools: Schemas, parallel: bool, spell: Spell) -> str:
    calls = (
        f"{quote(f'call:{name}')} {_value({**s, 'type': 'object'}, spell)}"
        for name, s in tools.items()
    )
    lazy = "[lazy]" if spell(_QUOTE).startswith('"') else ""  # a special token ends it anyway
    return "\n".join(
        [
            f"start: call{'+' if parallel else ''}",
            f"call: {spell(_OPENER)} ({' | '.join(calls)}) {spell(_CLOSER)}",
            f"string: {spell(_QUOTE)} rest",
            f"rest{lazy}: /(.|\\n)*/ {spell(_QUOTE)}",
            f'object: "{{" {_listed("/[a-zA-Z0-9_-]+:/ value")} "}}"',
            f'value: string | object | "[" {_listed("value")} "]" | PLAIN',
            "PLAIN: /true|false|null|-?(0|[1-9][0-9]*)(\\.[0-9]+)?/",
        ]
    )


def _calls_without_text(messages: Messages) -> Messages:
    """Its template puts such text after the results, and ends the turn that should go on."""
    return [m | {"content": ""} if m.get("tool_calls") else m for m in messages]


FORMAT = ToolFormat(
    _OPENER,
    _OPENER,
    _CLOSER,
    _HEAD,
    _grammar,
    other_markers=(_QUOTE,),
    adapt=_calls_without_text,
    convert=_convert,
)
