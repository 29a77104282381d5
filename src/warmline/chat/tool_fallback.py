"""Gives tools to a model whose template has no place for them, as text in ordinary messages."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from warmline.chat.calls.writer import write_calls
from warmline.inputs.call_format import CallFormat
from warmline.inputs.named_formats import HERMES, json_list

# Which SmolLM2 was trained on. Hermes's parser reads it too.
_LISTED = json_list("<tool_call>", "</tool_call>")

INSTRUCTIONS = """\
You have these functions:
<tools>{tools}</tools>

If a function is needed to answer, reply with only this:
{example}
Otherwise, answer in plain text."""
# Small models copy any tag put around a result, and repeat the call unless told to answer.
RESULT, AFTER_RESULTS = "Result of the call: {}\n\n", "Use this to answer in plain text."


def with_tools_as_text(
    messages: Sequence[dict[str, Any]],
    tools: Sequence[Mapping[str, Any]],
    format: CallFormat = HERMES,
) -> list[dict[str, Any]]:
    format = _LISTED if format == HERMES else format
    plain = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = "".join(RESULT.format(message["content"]) for message in run)
            plain.append({"role": "user", "content": results + AFTER_RESULTS})
        else:
            plain += (calls_as_text(message, format) for message in run)
    if not tools:
        return plain
    example = write_calls(format, [("function_name", {"argument": "value"})])
    instructions = INSTRUCTIONS.format(
        tools=json.dumps(list(tools), ensure_ascii=False), example=example
    )
    if plain[0]["role"] == "system":
        instructions = f"{plain.pop(0)['content']}\n\n{instructions}"
    return [{"role": "system", "content": instructions}, *plain]


def calls_as_text(message: dict[str, Any], format: CallFormat) -> dict[str, Any]:
    if not message.get("tool_calls"):
        return message
    functions = [call.get("function", call) for call in message["tool_calls"]]
    text = write_calls(format, [(str(f.get("name")), f.get("arguments") or {}) for f in functions])
    return {"role": message["role"], "content": f"{message['content']}\n{text}".lstrip()}
