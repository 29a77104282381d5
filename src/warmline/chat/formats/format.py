"""What a tool-call format declares."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from warmline.inputs.grammar import Spell, json_rule, quote

# The start of {"name": ..., "arguments": ...}, up to the arguments, perhaps in a list.
JSON_HEAD = re.compile(
    r'\s*\[?\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"(?P<name>[^"\\]+)"\s*,\s*'
    r'"(?:arguments|parameters)"\s*:\s*(?=\{)'
)

Messages = list[dict[str, Any]]
Schemas = Mapping[str, Any]  # of arguments, by tool


@dataclass(frozen=True)
class ToolFormat:
    sign: str  # in the templates that use it
    opener: str  # starts calls, anywhere in a reply
    closer: str
    head: re.Pattern[str]  # from the opener to the arguments, with the group `name`
    # Lark for `start`, given whether there may be several calls.
    grammar: Callable[[Schemas, bool, Spell], str]
    opener_is_optional: bool = False  # at the start of a reply
    other_markers: tuple[str, ...] = ()
    # Rewrites earlier calls and their results into the form that its templates insist on.
    adapt: Callable[[Messages], Messages] = list
    # Where arguments are not JSON: reads them, from the head to the closer, by their schema.
    convert: Callable[[str, Any], dict[str, Any]] | None = None
    tools_in_system: bool = False  # its templates take them as a field of that message


def json_call_rule(tools: Schemas, arguments_key: str) -> str:
    """Lark for `call`."""
    heads = {f'{{"name": {quote(name)}, "{arguments_key}": ': s for name, s in tools.items()}
    return "call: " + " | ".join(f'{quote(head)} {json_rule(s)} "}}"' for head, s in heads.items())


def properties_of(schema: Any) -> dict[str, Any]:
    listed = schema.get("properties") if isinstance(schema, dict) else None
    return listed if isinstance(listed, dict) else {}


def required_of(schema: Any) -> list[str]:
    listed = schema.get("required") if isinstance(schema, dict) else None
    return [name for name in properties_of(schema) if isinstance(listed, list) and name in listed]


def part_rule(part: Any, whole: Any) -> str:
    """For one argument as JSON. Its schema may refer to the definitions in the whole."""
    definitions = {key: whole[key] for key in ("$defs", "definitions") if key in whole}
    return json_rule(definitions | (part if isinstance(part, dict) else {}))
