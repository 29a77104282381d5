"""Phi-4-mini: a JSON list of calls between <|tool_call|> and <|/tool_call|>."""

from warmline.chat.formats.format import JSON_HEAD, Schemas, ToolFormat, json_call_rule
from warmline.inputs.grammar import Spell

_OPENER, _CLOSER = "<|tool_call|>", "<|/tool_call|>"


def _grammar(tools: Schemas, parallel: bool, spell: Spell) -> str:
    more = '(", " call)*' if parallel else ""
    return f'start: {spell(_OPENER)} "[" call {more} "]" {spell(_CLOSER)}\n' + json_call_rule(
        tools, "arguments"
    )


FORMAT = ToolFormat("<|/tool|>", _OPENER, _CLOSER, JSON_HEAD, _grammar, tools_in_system=True)
