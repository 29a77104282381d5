"""Llama 3: a reply that is {"name": ..., "parameters": ...}, perhaps after <|python_tag|>."""

from collections import deque
from typing import Any

from warmline.chat.formats.format import JSON_HEAD, Messages, Schemas, ToolFormat, json_call_rule
from warmline.inputs.grammar import Spell

_OPENER = "<|python_tag|>"


def _grammar(tools: Schemas, parallel: bool, spell: Spell) -> str:
    # Its templates refuse a message with more than one call.
    return f"start: {spell(_OPENER)}? call\n" + json_call_rule(tools, "parameters")


def _one_call_a_message(messages: Messages) -> Messages:
    """Each call is followed by its result, taken in order."""
    adapted: Messages = []
    waiting: deque[dict[str, Any]] = deque()
    for message in messages:
        if message["role"] != "tool":
            adapted += waiting
            calls = message.get("tool_calls", ())
            waiting = deque([message | {"tool_calls": [call]} for call in calls] or [message])
            adapted.append(waiting.popleft())
        else:
            adapted += [message, waiting.popleft()] if waiting else [message]
    return adapted + list(waiting)


FORMAT = ToolFormat(
    "ipython",
    _OPENER,
    "",
    JSON_HEAD,
    _grammar,
    opener_is_optional=True,
    adapt=_one_call_a_message,
)
