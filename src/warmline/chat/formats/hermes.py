"""Hermes and Qwen: <tool_call>{"name": ..., "arguments": ...}</tool_call>, once for each call."""

from warmline.chat.formats.format import JSON_HEAD, Schemas, ToolFormat, json_call_rule
from warmline.inputs.grammar import Spell


def _grammar(tools: Schemas, parallel: bool, spell: Spell) -> str:
    more = '("\\n" wrapped)*' if parallel else ""
    return (
        f"start: wrapped {more}\n"
        f'wrapped: {spell("<tool_call>")} "\\n" call "\\n" {spell("</tool_call>")}\n'
        + json_call_rule(tools, "arguments")
    )


FORMAT = ToolFormat("<tool_call>", "<tool_call>", "</tool_call>", JSON_HEAD, _grammar)
