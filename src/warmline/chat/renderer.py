"""Writes a conversation as the text that the model is shown."""

import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from itertools import groupby
from typing import Any

from warmline.chat import tool_fallback
from warmline.chat.conversation import Chat
from warmline.chat.formats import format_of
from warmline.chat.formats.format import Messages
from warmline.errors import InputError
from warmline.inputs.chat_template import ChatTemplate, TemplateRefusal

_GOES_ON = "WARMLINE_CONTINUES_HERE"


class Renderer:
    def __init__(self, template: ChatTemplate, chat: Chat, now: datetime | None) -> None:
        self._template, self._chat, self._now = template, chat, now
        self._functions = chat.functions
        self._source = template.source
        self._native_format = format_of(self._source)
        self.tool_format = self._native_format or tool_fallback.FORMAT

    def render(self, messages: Messages) -> str:
        if not self._chat.continue_final_message:
            return self.render_whole(messages)
        if len(messages) < 2 or messages[-1]["role"] != "assistant":
            raise InputError("only an assistant's message, after a user's, can be continued")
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
        if format := self._native_format:
            messages = format.adapt(messages)
            if "tool_calls" not in self._source:
                messages = [tool_fallback.calls_as_text(message, format) for message in messages]
            if tools and format.tools_in_system:
                messages = _with_tools_in_system(messages, tools)
        else:
            messages, tools = tool_fallback.with_tools_as_text(messages, tools), []

        # Where a template refuses a system message or leaves it out, it becomes a user's text.
        has_system = any(message["role"] == "system" for message in messages)
        for kept in (len(messages), 1) if has_system else ():
            shown = messages[:kept] + _system_as_user(messages[kept:])
            with suppress(TemplateRefusal):
                text = self._fill(shown, tools)
                if self._keeps_systems(shown, tools, text):
                    return text
        return self._fill(_system_as_user(messages) if has_system else messages, tools)

    def _keeps_systems(self, messages: Messages, tools: list[Mapping[str, Any]], text: str) -> bool:
        systems = [m for m in messages if m["role"] == "system"]
        if all(message["content"].strip() in text for message in systems):
            return True
        # It may only have edited them, as SmolLM3's takes out /no_think.
        marked = [m | {"content": _GOES_ON} if m["role"] == "system" else m for m in messages]
        return self._fill(marked, tools).count(_GOES_ON) >= len(systems)

    def _fill(self, messages: Messages, tools: list[Mapping[str, Any]]) -> str:
        smollm3s = {"xml_tools": tools} if tools and "xml_tools" in self._source else {}
        return self._template.render(
            messages,
            tools=tools or None,
            add_generation_prompt=self._chat.add_generation_prompt
            and not self._chat.continue_final_message,
            variables={**smollm3s, **self._chat.variables},
            now=self._now,
        )


def _with_tools_in_system(messages: Messages, tools: list[Mapping[str, Any]]) -> Messages:
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": "You have these tools."}, *messages]
    listed = json.dumps([tool.get("function", tool) for tool in tools], ensure_ascii=False)
    return [messages[0] | {"tools": listed}, *messages[1:]]


def _system_as_user(messages: Messages) -> Messages:
    """In place, and joined to a user's message beside it, since roles often must alternate."""
    result = []
    for is_asking, run in groupby(messages, lambda m: m["role"] in ("system", "user")):
        if is_asking:
            result.append({"role": "user", "content": "\n\n".join(m["content"] for m in run)})
        else:
            result += run
    return result
