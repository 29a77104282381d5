"""Writes calls as a model would, for a history whose template has no place for them."""

import json
from collections.abc import Sequence
from typing import Any

from warmline.inputs.call_format import (
    Arguments,
    CallFormat,
    JsonEnvelope,
    LiteralArguments,
    TaggedArguments,
)
from warmline.inputs.markers import ID, KEY, NAME, TYPE

JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def write_calls(format: CallFormat, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
    """Each call is a name and its arguments."""

    def write(index: int, name: str, arguments: dict[str, Any]) -> str:
        head, tail, style = format.heads[0], format.tail, format.arguments
        if isinstance(style, JsonEnvelope):
            head, tail = head + style.opening, style.closing + tail
        head, tail = (text.replace(ID, str(index)).replace(NAME, name) for text in (head, tail))
        return head + _arguments(style, arguments) + tail

    written = (write(index, *call) for index, call in enumerate(calls))
    return format.opener + (format.separator or "").join(written) + format.closer


def _arguments(style: Arguments, arguments: dict[str, Any]) -> str:
    if not isinstance(style, TaggedArguments | LiteralArguments):
        return _json(arguments)
    keys = sorted(arguments, key=str.lower) if style.is_sorted else list(arguments)
    if isinstance(style, TaggedArguments):
        return style.separator.join(_tagged(style, key, arguments[key]) for key in keys)
    quote = style.raw_quote
    members = (
        literal_key(k, quote) + style.assignment + literal(arguments[k], quote) for k in keys
    )
    return style.separator.join(members)


def _tagged(tags: TaggedArguments, key: str, value: Any) -> str:
    if isinstance(value, str):
        return tags.string_opener.replace(KEY, key) + value + tags.closer
    opener = tags.value_opener.replace(TYPE, JSON_TYPES[type(value)]).replace(KEY, key)
    return opener + _json(value) + tags.closer


def literal(value: Any, raw_quote: str) -> str:
    if not raw_quote:
        return str(value) if isinstance(value, bool | None) else _json(value)
    if isinstance(value, list):
        return f"[{','.join(literal(item, raw_quote) for item in value)}]"
    if isinstance(value, dict):
        members = (
            f"{literal_key(key, raw_quote)}:{literal(value[key], raw_quote)}"
            for key in sorted(value, key=str.lower)
        )
        return f"{{{','.join(members)}}}"
    return raw_quote + value + raw_quote if isinstance(value, str) else _json(value)


def literal_key(key: str, raw_quote: str) -> str:
    """Bare, unless it could then be misread."""
    is_plain = key == key.strip() != "" and all(c.isalnum() or c in "_-. $@/#" for c in key)
    return key if is_plain else literal(key, raw_quote)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
