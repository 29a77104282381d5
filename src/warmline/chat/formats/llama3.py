"""Llama 3: a reply that is {"name": ..., "parameters": ...}, perhaps after <|python_tag|>."""

from collections.abc import Mapping

from warmline.chat.formats.format import JSON_HEAD, ToolFormat, json_call_rule
from warmline.text.grammar import Spell


def _grammar(tools: Mapping[str, str], parallel: bool, spell: Spell) -> str:
    # Its templates refuse a message with more than one call.
    return "start: call\n" + json_call_rule(tools, "parameters")


FORMAT = ToolFormat("ipython", "<|python_tag|>", "", JSON_HEAD, _grammar, opener_is_optional=True)
