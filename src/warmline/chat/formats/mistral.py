"""Mistral: [TOOL_CALLS] then a JSON list of calls or, in newer models, name[ARGS]{...} for each."""

import re
from collections.abc import Mapping

from warmline.chat.formats.format import JSON_HEAD, ToolFormat, json_call_rule
from warmline.text.grammar import Spell, quote

_OPENER, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


def _list_grammar(tools: Mapping[str, str], parallel: bool, spell: Spell) -> str:
    more = '(", " call)*' if parallel else ""
    return f'start: {spell(_OPENER)} "[" call {more} "]"\n' + json_call_rule(tools, "arguments")


def _named_grammar(tools: Mapping[str, str], parallel: bool, spell: Spell) -> str:
    middle = f"({spell(_ID)} /[a-zA-Z0-9]{{9}}/)? {spell(_ARGUMENTS)}"
    calls = " | ".join(f"{quote(name)} {middle} {rule}" for name, rule in tools.items())
    return f"start: call{'+' if parallel else ''}\ncall: {spell(_OPENER)} ({calls})"


_NAMED_HEAD = re.compile(r"\s*(?P<name>[\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*(?=\{)")

LIST_FORMAT = ToolFormat(_OPENER, _OPENER, "", JSON_HEAD, _list_grammar)
NAMED_FORMAT = ToolFormat(
    _ARGUMENTS, _OPENER, "", _NAMED_HEAD, _named_grammar, other_markers=(_ID, _ARGUMENTS)
)
