"""A conversation as a caller gives it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from warmline.errors import InputError, check_integer
from warmline.inputs.chat_template import Message

MAX_TOOLS = 512

Messages = list[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Chat:
    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()  # in OpenAI's shape
    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: Sequence[str] | None = None  # by name; all of them by default
    parallel_tool_calls: bool = True
    max_tool_calls: int | None = None  # in one reply
    thinking_budget: int | None = None  # tokens, after which the model's thought is closed for it
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    truncate: bool = False  # drop the oldest turns when the context is full
    context_length: int | None = None  # to truncate to, if it is below the model's
    cache_salt: str | None = None
    adapter: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.tools, list | tuple):
            raise InputError(f"tools must be a list, not {self.tools!r:.80}")
        if not isinstance(self.variables, Mapping):
            raise InputError("chat_template_kwargs must map names to values")
        for name in ("max_tool_calls", "thinking_budget"):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), 0)

    @cached_property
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
