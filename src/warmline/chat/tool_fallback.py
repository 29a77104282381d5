"""Gives tools to a model whose template has no place for them, as text in ordinary messages."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from warmline.chat.formats import hermes
from warmline.chat.formats.format import ToolFormat

FORMAT = hermes.FORMAT

INSTRUCTIONS = """\
You have these functions:
<tools>{tools}</tools>

If a function is needed to answer, reply with only this:
<tool_call>[{{"name": "function_name", "arguments": {{"argument": "value"}}}}]</tool_call>
Otherwise, answer in plain text."""
# Small models copy any tag put around a result, and repeat the call unless told to answer.
RESULT, AFTER_RESULTS = "Result of the call: {}\n\n", "Use this to answer in plain text."


def with_tools_as_text(
    messages: Sequence[dict[str, Any]], tools: Sequence[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    plain = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = "".join(RESULT.format(message["content"]) for message in run)
            plain.append({"role": "user", "content": results + AFTER_RESULTS})
        else:
            plain += (calls_as_text(message, FORMAT) for message in run)
    if not tools:
        return plain
    instructions = INSTRUCTIONS.format(tools=json.dumps(list(tools), ensure_ascii=False))
    if plain[0]["role"] == "system":
        instructions = f"{plain.pop(0)['content']}\n\n{instructions}"
    return [{"role": "system", "content": instructions}, *plain]


def calls_as_text(message: dict[str, Any], format: ToolFormat) -> dict[str, Any]:
    if not message.get("tool_calls"):
        return message
    functions = [call.get("function", call) for call in message["tool_calls"]]
    calls = [{"name": f.get("name"), "arguments": f.get("arguments", {})} for f in functions]
    text = format.opener + json.dumps(calls, ensure_ascii=False) + format.closer
    return {"role": message["role"], "content": f"{message['content']}\n{text}".lstrip()}
