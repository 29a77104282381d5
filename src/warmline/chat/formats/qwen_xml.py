"""Qwen3.5 and Qwen3-Coder: <function=name>, with <parameter=key>value</parameter> for each."""

import re
from contextlib import suppress
from typing import Any

from warmline.chat.formats.format import Schemas, ToolFormat, part_rule, properties_of, required_of
from warmline.inputs.grammar import Spell, quote
from warmline.inputs.model_json import read_model_json

_OPENER, _CLOSER, _END = "<tool_call>", "</tool_call>", "\n</parameter>"
_HEAD = re.compile(r"\s*<function=(?P<name>[^>\n]+)>")
_PARAMETER = re.compile(
    r"<parameter=([^<>\n]+)>\n?(.*?)\n?(?:</parameter>|(?:</function>\s*)?\Z)", re.DOTALL
)
_PYTHONS = {"True": True, "False": False, "None": None}  # which its template writes


def _options(name: str, whole: Any) -> list[dict[str, Any]]:
    """The schemas that an argument may follow, one reference deep."""

    def resolved(part: Any) -> dict[str, Any]:
        if isinstance(part, dict) and "$ref" in part:
            section, _, key = str(part["$ref"]).removeprefix("#/").partition("/")
            part = whole[section].get(key) if isinstance(whole.get(section), dict) else None
        return part if isinstance(part, dict) else {}

    schema = resolved(properties_of(whole).get(name))
    listed = schema.get("anyOf", schema.get("oneOf"))
    return [schema, *map(resolved, listed if isinstance(listed, list) else ())]


def _may_be(kind: str, options: list[dict[str, Any]]) -> bool:
    """A string is written bare, so only the schema tells "1" from 1."""
    return any(kind in str(option.get("type")) for option in options)


def _convert(text: str, schema: Any) -> dict[str, Any]:
    arguments = dict(_PARAMETER.findall(text))
    for name, word in arguments.items():
        options = _options(name, schema)
        is_null = word in ("None", "null") and _may_be("null", options)
        if is_null or not _may_be("string", options):
            with suppress(ValueError):
                arguments[name] = _PYTHONS[word] if word in _PYTHONS else read_model_json(word)
    return arguments


def _parameter(name: str, whole: Any) -> str:
    options = _options(name, whole)
    if not _may_be("string", options):
        words = [part_rule(properties_of(whole)[name], whole)]
        words += ['"True"', '"False"'] if _may_be("boolean", options) else []
        words += ['"None"'] if _may_be("null", options) else []
        value = f"({' | '.join(words)}) {quote(_END)}"
    elif isinstance(choices := options[0].get("enum"), list):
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
