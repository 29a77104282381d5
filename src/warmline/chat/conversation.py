"""A conversation as a caller gives it, and the text that the model is shown."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import groupby
from typing import Any, Literal

from warmline.chat import tool_fallback
from warmline.chat.formats import format_of
from warmline.chat.formats.format import ToolFormat
from warmline.errors import InputError
from warmline.text.chat_template import ChatTemplate, Message
from warmline.text.grammar import Grammar, Spell, json_rule

MAX_TOOLS = 512

Messages = list[dict[str, Any]]
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True, kw_only=True)
class Chat:
    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()  # in OpenAI's shape
    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: Sequence[str] | None = None  # by name; all of them by default
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    truncate: bool = False  # drop the oldest turns when the context is full
    cache_salt: str | None = None
    adapter: str | None = None

    def functions(self) -> dict[str, Mapping[str, Any]]:
        """The tools that may be called, by name."""
        if len(self.tools) > MAX_TOOLS:
            raise InputError(f"there are {len(self.tools)} tools; the limit is {MAX_TOOLS}")
        functions = {}
        for tool in self.tools:
            function = tool.get("function", tool) if isinstance(tool, Mapping) else None
            if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
                raise InputError(f"a tool must be a function with a name, unlike {tool!r:.80}")
            functions[function["name"]] = function
        if unknown := [name for name in self.allowed_tools or () if name not in functions]:
            raise InputError(f"tool_choice names {unknown[0]!r:.80}, which is not among the tools")
        if self.allowed_tools is not None:
            functions = {name: functions[name] for name in self.allowed_tools}
        if self.tool_choice == "required" and not functions:
            raise InputError("tool_choice requires a call, but there are no tools")
        return {} if self.tool_choice == "none" else functions


class Renderer:
    def __init__(self, template: ChatTemplate, chat: Chat, now: datetime | None) -> None:
        self._template, self._chat, self._now = template, chat, now
        self._functions = chat.functions()
        self._native_format = format_of("".join(template.sources.values()))
        self.tool_format: ToolFormat | None = None
        if self._functions:
            self.tool_format = self._native_format or tool_fallback.FORMAT

    def render(self, messages: Messages) -> str:
        chat, begun = self._chat, ""
        if chat.continue_final_message:
            if len(messages) < 2 or messages[-1]["role"] != "assistant":
                raise InputError("only an assistant's message, after a user's, can be continued")
            messages, begun = messages[:-1], messages[-1]["content"]
        # A forced call is left to the grammar, so that forcing one does not change the prompt.
        tools = [
            tool
            for tool in (chat.tools if self._functions else ())
            if chat.tool_choice == "required"
            or tool.get("function", tool)["name"] in self._functions
        ]
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        if not self._native_format:
            messages, tools = tool_fallback.with_tools_as_text(messages, tools), []

        # Where a template refuses a system message or leaves it out, it becomes a user's text.
        systems = [m["content"].strip() for m in messages if m["role"] == "system"]
        for kept in (len(messages), 1) if systems else ():
            with suppress(InputError):
                text = self._fill(messages[:kept] + _system_as_user(messages[kept:]), tools)
                if all(content in text for content in systems):
                    return text + begun
        return self._fill(_system_as_user(messages) if systems else messages, tools) + begun

    def call_grammar(self, spell: Spell) -> Grammar | None:
        if self._chat.tool_choice != "required" or not self.tool_format:
            return None
        rules = {name: f"arguments_{index}" for index, name in enumerate(self._functions)}
        lines = [self.tool_format.grammar(rules, self._chat.parallel_tool_calls, spell)]
        for name, function in self._functions.items():
            schema = function.get("parameters") or _NO_PARAMETERS
            if isinstance(schema, dict) and "properties" in schema:  # no made-up arguments
                schema = {"type": "object", "additionalProperties": False} | schema
            lines.append(f"{rules[name]}: {json_rule(schema)}")
        return Grammar("\n".join(lines))

    def _fill(self, messages: Messages, tools: list[Mapping[str, Any]]) -> str:
        return self._template.render(
            messages,
            tools=tools or None,
            add_generation_prompt=self._chat.add_generation_prompt
            or self._chat.continue_final_message,
            variables=self._chat.variables,
            now=self._now,
        )


def _system_as_user(messages: Messages) -> Messages:
    """In place, and joined to a user's message beside it, since roles often must alternate."""
    result = []
    for is_asking, run in groupby(messages, lambda m: m["role"] in ("system", "user")):
        if is_asking:
            result.append({"role": "user", "content": "\n\n".join(m["content"] for m in run)})
        else:
            result += run
    return result


def drop_oldest_turns(
    messages: Messages, stride: int, fits: Callable[[Messages], bool]
) -> Messages:
    """The system message and the latest turns that fit, or the last turn if none do.

    Cuts are tried about `stride` characters apart, counted from the start. So a cut stays where it
    is for several turns, and the cache stays valid for as long.
    """
    kept = next((i for i, m in enumerate(messages) if m["role"] not in ("system", "developer")), 0)
    starts = list(_turn_starts(messages, kept))
    coarse = {characters // stride: index for index, characters in reversed(starts)}
    cuts = sorted({kept, *coarse.values()})
    cuts += [index for index, _ in starts if index > cuts[-1]]
    first = bisect_left(cuts[:-1], True, key=lambda cut: fits(messages[:kept] + messages[cut:]))
    return messages[:kept] + messages[cuts[first] :]


def _turn_starts(messages: Messages, first: int) -> Iterator[tuple[int, int]]:
    """The index of each user's message, and the characters before it."""
    characters = 0
    for index in range(first, len(messages)):
        if messages[index]["role"] == "user":
            yield index, characters
        characters += len(messages[index]["content"]) + 16  # about what a template adds
