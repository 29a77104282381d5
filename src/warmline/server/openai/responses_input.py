"""Reads a request to OpenAI's /v1/responses into a conversation."""

import logging
from collections.abc import Callable
from typing import Any, ClassVar, Literal

from pydantic import Field

from warmline.chat.conversation import Chat
from warmline.errors import InputError
from warmline.inputs.chat_template import content_text
from warmline.sampling_params import SamplingParams
from warmline.server.failures import refuse
from warmline.server.openai.fields import (
    OutputFormat,
    TopP,
    qualified,
    read_tool_choice,
    reasoning_variables,
    spoken_text,
)
from warmline.server.wire import Body, Json

logger = logging.getLogger("warmline")


class Item(Body):
    type: (
        Literal["message", "function_call", "function_call_output", "reasoning", "item_reference"]
        | None
    ) = None
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Json] = ""
    summary: list[Json] = Field(default_factory=list)
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: str = ""
    output: str | list[Json] = ""

    @property
    def is_reference(self) -> bool:
        """Both a message and a reference may leave out their type."""
        return self.type == "item_reference" or bool(self.id and not (self.type or self.role))


class Tool(Body):
    type: str
    name: str = ""
    description: str = ""
    parameters: Json | None = None
    strict: bool = False
    tools: list["Tool"] = Field(default_factory=list)  # of a namespace

    def function(self, name: str) -> Json:
        described = self.model_dump(include={"description", "parameters"}, exclude_unset=True)
        return {"name": name, **described, **({"strict": True} if self.strict else {})}


class ReasoningOptions(Body):
    unsupported: ClassVar = {"context": ("auto",), "mode": ("standard",)}

    effort: str | None = None


class CacheOptions(Body):
    unsupported: ClassVar = {"prewarm": (False,)}


class TextOptions(Body):
    unsupported: ClassVar = {"verbosity": ("medium",)}

    format: OutputFormat = OutputFormat.model_validate({"type": "text"})


class ResponseBody(Body):
    unsupported: ClassVar = {
        "background": (False,),
        "top_logprobs": (0,),
        "context_management": ([],),
        **dict.fromkeys(("conversation", "prompt", "moderation", "session_id"), ()),
    }

    model: str | None = None
    input: str | list[Item] = Field(default_factory=list)
    include: list[str] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    tools: list[Tool] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    prompt_cache_options: CacheOptions = CacheOptions()
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Json = Field(default_factory=dict)
    chat_template_kwargs: Json = Field(default_factory=dict)
    cache_salt: str | None = None
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: TopP | None = None
    top_k: int | None = None
    seed: int | None = None

    def sampling_params(self) -> SamplingParams:
        if "message.output_text.logprobs" in self.include:
            raise refuse("include", "log probabilities come from /v1/chat/completions")
        return SamplingParams(
            max_tokens=self.max_output_tokens,
            **self.model_dump(include={"temperature", "top_p", "top_k", "seed"}),
            structured_outputs=self.text.format.structured_outputs(),
        )

    def functions(self) -> dict[str, tuple[str | None, Tool]]:
        """By the name that the model sees: each function, and its namespace."""
        functions = {}
        for outer in self.tools:
            namespace = outer.name if outer.type == "namespace" else None
            for tool in outer.tools if outer.type == "namespace" else [outer]:
                if tool.type != "function":
                    # Clients send hosted tools with every request, so refusing would lock them out.
                    logger.warning(
                        "skipped a tool of type %.40r: only functions run here", tool.type
                    )
                elif not tool.name:
                    raise InputError("a function tool needs a name")
                else:
                    functions[qualified(namespace, tool.name)] = (namespace, tool)
        return functions

    def chat(
        self, functions: dict[str, tuple[str | None, Tool]], stored_item: Callable[[str], Json]
    ) -> Chat:
        if isinstance(self.tool_choice, dict) and self.tool_choice.get("type") not in (
            "function",
            "allowed_tools",
        ):
            raise refuse("tool_choice", "only a function can be chosen")
        return Chat(
            messages=_messages(self._items(stored_item)),
            tools=[
                {"type": "function", "function": tool.function(name)}
                for name, (_, tool) in functions.items()
            ],
            **read_tool_choice(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            variables=reasoning_variables(self.reasoning.effort) | self.chat_template_kwargs,
            truncate=self.truncation == "auto",
            cache_salt=self.cache_salt,
        )

    def _items(self, stored_item: Callable[[str], Json]) -> list[Item]:
        if isinstance(self.input, str):
            return [Item(role="user", content=self.input)]
        if not (self.input or self.instructions or self.previous_response_id):
            raise InputError("give input, instructions or previous_response_id")
        # With repeats, a small body could stand for a huge prompt.
        referred = [item.id for item in self.input if item.is_reference]
        if len(set(referred)) < len(referred):
            raise InputError("input refers to the same item twice")
        return [Item(**stored_item(item.id)) if item.is_reference else item for item in self.input]


def _messages(items: list[Item]) -> list[Json]:
    """An assistant's reasoning, text and calls are separate items, but one message."""
    messages: list[dict[str, Any]] = []

    def assistant() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        if item.type == "function_call_output":
            output = content_text(item.output)
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
        elif item.type == "function_call":
            function = {"name": qualified(item.namespace, item.name), "arguments": item.arguments}
            call = {"id": item.call_id, "type": "function", "function": function}
            assistant().setdefault("tool_calls", []).append(call)
        elif item.type == "reasoning":
            assistant()["reasoning_content"] = content_text(item.content or item.summary)
        elif item.role == "assistant":
            assistant()["content"] += spoken_text(item.content)
        elif item.role:
            messages.append({"role": item.role, "content": content_text(item.content)})
        else:
            raise InputError("a message in input needs a role")
    return messages
