"""What a tool-call format declares."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from warmline.text.grammar import Spell, quote

# The start of {"name": ..., "arguments": ...}, up to the arguments, perhaps in a list.
JSON_HEAD = re.compile(
    r'\s*\[?\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"(?P<name>[^"\\]+)"\s*,\s*'
    r'"(?:arguments|parameters)"\s*:\s*(?=\{)'
)

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class ToolFormat:
    sign: str  # in the templates that use it
    opener: str  # starts calls, anywhere in a reply
    closer: str
    head: re.Pattern[str]  # from the opener to the arguments, with the group `name`
    # Lark for `start`, from each tool's name and the rule for its arguments, and whether there
    # may be several calls.
    grammar: Callable[[Mapping[str, str], bool, Spell], str]
    opener_is_optional: bool = False  # at the start of a reply
    other_markers: tuple[str, ...] = ()
    # Rewrites earlier calls and their results into the form that its templates insist on.
    adapt: Callable[[Messages], Messages] = list


def json_call_rule(tools: Mapping[str, str], arguments_key: str) -> str:
    """Lark for `call`."""
    heads = {f'{{"name": {quote(name)}, "{arguments_key}": ': rule for name, rule in tools.items()}
    return "call: " + " | ".join(f'{quote(head)} {rule} "}}"' for head, rule in heads.items())
