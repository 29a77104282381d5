"""Writes a conversation as the text that the model is shown."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

from warmline.chat import tool_fallback
from warmline.chat.conversation import Chat, Messages
from warmline.chat.formats import formats_of
from warmline.chat.images import ChatImages
from warmline.chat.repair_search import fill_with_repairs
from warmline.chat.repairs import TemplateInput
from warmline.errors import InputError
from warmline.inputs.chat_template import ChatTemplate
from warmline.inputs.named_formats import ParserConfig

_GOES_ON = "WARMLINE_CONTINUES_HERE"
# For a template that does not name one of these efforts. All that read one know the three levels.
_NEAREST_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
# What templates call a message's reasoning, when it is not `reasoning_content`.
_REASONING_FIELD = re.compile(r"message(?:\.|\[['\"])(thinking|reasoning|thought)\b")


class Renderer:
    def __init__(
        self,
        template: ChatTemplate,
        chat: Chat,
        now: datetime | None,
        parsers: ParserConfig | None = None,
        images: ChatImages | None = None,
    ) -> None:
        self._images = images
        self._template, self._chat, self._now = template, chat, now
        self._functions = chat.functions
        self._source = template.source
        self.formats = formats_of(template, parsers or ParserConfig())

    def render(self, messages: Messages) -> str:
        if not self._chat.continue_final_message:
            return self.render_whole(messages)
        if messages[-1]["role"] != "assistant":
            raise InputError("only an assistant's message can be continued")
        begun = messages[-1] | {"content": messages[-1]["content"] + _GOES_ON}
        text, found, _ = self.render_whole([*messages[:-1], begun]).rpartition(_GOES_ON)
        if not found:
            raise InputError("the chat template leaves out the message that is to be continued")
        return text

    def render_whole(self, messages: Messages) -> str:
        """With the last message closed, even if the chat continues it."""
        chat = self._chat
        # Forcing or forbidding a call is left to the grammar, so that the cache stays valid.
        tools = [
            tool if "function" in tool else {"type": "function", "function": tool}
            for tool in chat.tools
            if chat.tool_choice != "auto" or tool.get("function", tool)["name"] in self._functions
        ]
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        messages = [_in_schema_order(message, tools) for message in messages]
        variables = dict(chat.variables)
        effort = str(variables.get("reasoning_effort"))
        if effort in _NEAREST_EFFORTS and not re.search(f"['\"]{effort}['\"]", self._source):
            variables["reasoning_effort"] = _NEAREST_EFFORTS[effort]
        if "enable_thinking" in variables and "enable_thinking" not in self._source:
            variables.setdefault("thinking", variables["enable_thinking"])  # as Granite 3 calls it
        formats = self.formats
        if formats.takes_tools:
            if "tool_calls" not in self._source and any("tool_calls" in m for m in messages):
                messages = [tool_fallback.calls_as_text(m, formats.calls) for m in messages]
            if tools and "<|/tool|>" in self._source:  # Phi-4-mini's
                messages = _with_tools_in_system(messages, tools)
        else:
            messages, tools = tool_fallback.with_tools_as_text(messages, tools, formats.calls), []
        text = fill_with_repairs(self._fill, TemplateInput(messages, tools or None, variables))
        return self._images.expand(text, messages) if self._images else text

    def _fill(self, given: TemplateInput) -> str:
        chat, messages, tools = self._chat, given.messages, given.tools
        field = "reasoning_content" not in self._source and _REASONING_FIELD.search(self._source)
        if field:
            messages = [
                m | {field[1]: m["reasoning_content"]} if m.get("reasoning_content") else m
                for m in messages
            ]
        if self._images:
            messages = [self._images.for_template(m, self._source) for m in messages]
        smollm3s = {"xml_tools": tools} if tools and "xml_tools" in self._source else {}
        return self._template.render(
            messages,
            tools=tools,
            add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
            variables={**smollm3s, **given.variables},
            now=self._now,
        )


def _in_schema_order(message: dict[str, Any], tools: list[Mapping[str, Any]]) -> dict[str, Any]:
    """Undoes a client's sorting of arguments. The cache has them as the model wrote them."""

    def restored(call: dict[str, Any]) -> dict[str, Any]:
        with suppress(KeyError, TypeError, StopIteration):  # it has no schema to go by
            function = call["function"]
            tool = next(t["function"] for t in tools if t["function"]["name"] == function["name"])
            arguments, names = function["arguments"], tool["parameters"]["properties"]
            if list(arguments) == sorted(arguments):
                ordered = {name: arguments[name] for name in names if name in arguments}
                return call | {"function": function | {"arguments": ordered | arguments}}
        return call

    if "tool_calls" not in message:
        return message
    return message | {"tool_calls": [*map(restored, message["tool_calls"])]}


def _with_tools_in_system(messages: Messages, tools: list[Mapping[str, Any]]) -> Messages:
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": "You have these tools."}, *messages]
    listed = json.dumps([tool.get("function", tool) for tool in tools], ensure_ascii=False)
    return [messages[0] | {"tools": listed}, *messages[1:]]
