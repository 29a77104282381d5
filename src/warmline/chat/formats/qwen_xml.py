"""Qwen3.5 and Qwen3-Coder: <function=name>, with <parameter=key>value</parameter> for each."""

import json
import re
from contextlib import suppress
from typing import Any

from warmline.chat.formats.format import Schemas, ToolFormat, part_rule, properties_of, required_of
from warmline.text.grammar import Spell, quote

_OPENER, _CLOSER, _END = "<tool_call>", "</tool_call>", "\n</parameter>"
_HEAD = re.compile(r"\s*<function=(?P<name>[^>\n]+)>")
_PARAMETER = re.compile(
    r"<parameter=([^<>\n]+)>\n?(.*?)\n?(?:</parameter>|(?:</function>\s*)?\Z)", re.DOTALL
)
_PYTHONS = {"True": True, "False": False, "None": None}  # which its template writes


def _is_text(schema: Any) -> bool:
    """A string is written bare, so only the schema tells "1" from 1."""
    if not isinstance(schema, dict):
        return False
    options = (
        [schema, *schema.get("anyOf", ())] if isinstance(schema.get("anyOf"), list) else [schema]
    )
    return any(
        isinstance(option, dict) and "string" in str(option.get("type")) for option in options
    )


def _convert(text: str, schema: Any) -> dict[str, Any]:
    arguments = dict(_PARAMETER.findall(text))
    for name, value in arguments.items():
        if not _is_text(properties_of(schema).get(name)):
            with suppress(ValueError, RecursionError):
                arguments[name] = _PYTHONS[value] if value in _PYTHONS else json.loads(value)
    return arguments


def _parameter(name: str, whole: Any) -> str:
    schema = properties_of(whole)[name]
    if not _is_text(schema):
        value = f"{part_rule(schema, whole)} {quote(_END)}"
    elif isinstance(choices := schema.get("enum"), list):
        value = f"({' | '.join(quote(f'{choice}{_END}') for choice in choices)})"
    else:
        value = "text"
    opening = quote(f"\n<parameter={name}>\n")
    return f"({opening} {value}){'' if name in required_of(whole) else '?'}"


def _grammar(tools: Schemas, parallel: bool, spell: Spell) -> str:
    calls = (
        " ".join([quote(f"\n<function={name}>"), *(_parameter(p, s) for p in properties_of(s))])
        for name, s in tools.items()
    )
    more = '("\\n" call)*' if parallel else ""
    return (
        f"start: call {more}\n"
        f'call: {spell(_OPENER)} ({" | ".join(calls)}) "\\n</function>\\n" {spell(_CLOSER)}\n'
        f"text[lazy]: /(.|\\n)*/ {quote(_END)}"
    )


FORMAT = ToolFormat("<function=", _OPENER, _CLOSER, _HEAD, _grammar, convert=_convert)
