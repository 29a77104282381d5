"""Mistral: [TOOL_CALLS] then a JSON list of calls or, in newer models, name[ARGS]{...} for each."""

import re
from hashlib import sha256
from typing import Any

from warmline.chat.formats.format import JSON_HEAD, Messages, Schemas, ToolFormat, json_call_rule
from warmline.inputs.grammar import Spell, json_rule, quote

_OPENER, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


def _list_grammar(tools: Schemas, parallel: bool, spell: Spell) -> str:
    more = '(", " call)*' if parallel else ""
    return f'start: {spell(_OPENER)} "[" call {more} "]"\n' + json_call_rule(tools, "arguments")


def _named_grammar(tools: Schemas, parallel: bool, spell: Spell) -> str:
    middle = f"({spell(_ID)} /[a-zA-Z0-9]{{9}}/)? {spell(_ARGUMENTS)}"
    calls = " | ".join(f"{quote(name)} {middle} {json_rule(s)}" for name, s in tools.items())
    return f"start: call{'+' if parallel else ''}\ncall: {spell(_OPENER)} ({calls})"


def _with_short_ids(messages: Messages) -> Messages:
    """Its templates take only ids of nine letters and digits. Other servers make longer ones."""

    def shortened(fields: dict[str, Any], key: str) -> dict[str, Any]:
        id = ascii(fields.get(key))[1:-1]
        is_fine = key not in fields or (len(id) == 9 and id.isalnum())
        return fields if is_fine else fields | {key: sha256(id.encode()).hexdigest()[:9]}

    return [
        m | {"tool_calls": [shortened(call, "id") for call in m["tool_calls"]]}
        if "tool_calls" in m
        else shortened(m, "tool_call_id")
        for m in messages
    ]


_NAMED_HEAD = re.compile(r"\s*(?P<name>[\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*(?=\{)")

LIST_FORMAT = ToolFormat(_OPENER, _OPENER, "", JSON_HEAD, _list_grammar, adapt=_with_short_ids)
NAMED_FORMAT = ToolFormat(
    _ARGUMENTS,
    _OPENER,
    "",
    _NAMED_HEAD,
    _named_grammar,
    other_markers=(_ID, _ARGUMENTS),
    adapt=_with_short_ids,
)
