"""Reads a request to Anthropic's /v1/messages into a conversation."""

import json
from base64 import b64decode
from collections.abc import Iterator
from itertools import groupby
from typing import ClassVar, Literal

from pydantic import Field

from warmline.chat.conversation import Chat
from warmline.errors import InputError
from warmline.inputs.chat_template import content_text, image_part, read_content
from warmline.sampling_params import SamplingParams
from warmline.server.conventions import (
    ChatOptions,
    OutputFormat,
    SamplingFields,
    without_billing_header,
)
from warmline.server.failures import refuse
from warmline.server.wire import Body, Json

# Starts a signature that carries omitted thinking back to the model. It is encoded, not secret.
SIGNATURE_PREFIX = "warmline:"

_SHOWN = ("text", "document", "search_result", "tool_reference", "image")


class Source(Body):
    """Of a document or an image."""

    type: Literal["text", "content", "base64", "url"]
    data: str = ""
    media_type: str = ""
    url: str = ""
    content: str | list[Json] = ""


class Block(Body):
    unsupported: ClassVar = {"status": ("completed", "failed")}

    type: Literal[
        "text", "document", "search_result", "tool_reference", "image",
        "thinking", "redacted_thinking", "tool_use", "tool_result",
    ]  # fmt: skip
    text: str = ""
    title: str = ""
    context: str = ""
    source: str | Source = ""
    citations: Json | list[Json] | None = None
    thinking: str = ""
    signature: str = ""
    id: str = ""
    name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: str = ""
    tool_name: str = ""
    content: "str | list[Block]" = ""
    is_error: bool = False
    status: str = "completed"

    def parts(self) -> list[Json]:
        """As OpenAI has them: text, and images."""
        source = self.source
        if self.type == "image":
            if not isinstance(source, Source) or source.type not in ("base64", "url"):
                raise InputError("an image's source must be of the type base64 or url")
            inline = f"data:{source.media_type};base64,{source.data}"
            return [image_part(source.url if source.type == "url" else inline)]
        if isinstance(self.content, list) and any(b.type == "image" for b in self.content):
            failure = [{"type": "text", "text": "Error:"}] if self._has_failed else []
            return [*failure, *(part for block in self.content for part in block.parts())]
        return [{"type": "text", "text": self._text()}]

    @property
    def _has_failed(self) -> bool:
        return self.is_error or self.status == "failed"

    def _text(self) -> str:
        if isinstance(self.citations, dict) and self.citations.get("enabled"):
            raise refuse("citations")
        source, content = self.source, self.content
        if isinstance(source, Source):
            if source.type in ("base64", "url"):
                raise InputError(f"a document's source must be text, not {source.type!r}")
            source = source.data or content_text(source.content)
        if isinstance(content, list):
            content = "\n".join(block._text() for block in content)
        pieces = (self.text, self.tool_name, self.title, self.context, source, content)
        text = "\n".join(filter(None, pieces))
        return f"Error: {text}" if self._has_failed else text

    def thought(self) -> str:
        if self.thinking or not self.signature.startswith(SIGNATURE_PREFIX):
            return self.thinking
        try:
            return b64decode(self.signature.removeprefix(SIGNATURE_PREFIX)).decode()
        except ValueError:
            raise InputError("a thinking block's signature is damaged") from None


class InputMessage(Body):
    unsupported: ClassVar = {"clear_at": ("never",), "output_config": ({},)}

    role: Literal["user", "assistant", "system"]
    content: str | list[Block]

    def blocks(self) -> list[Block]:
        content = self.content
        return [Block(type="text", text=content)] if isinstance(content, str) else content


def _plain(inputs: list[InputMessage]) -> Iterator[Json]:
    """Neighbours with one role are one turn. Its tool results come first, as messages."""
    for role, turn in groupby(inputs, lambda message: message.role):
        blocks = [block for message in turn for block in message.blocks()]
        parts = [part for block in blocks if block.type in _SHOWN for part in block.parts()]
        thoughts, calls, results = (
            [block for block in blocks if block.type == kind]
            for kind in ("thinking", "tool_use", "tool_result")
        )
        for block in results:
            content = read_content(block.parts())
            yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
        read = read_content if role == "user" else content_text
        message: Json = {"role": role, "content": read(parts)}
        if thoughts:
            message["reasoning_content"] = "\n".join(block.thought() for block in thoughts)
        if calls:
            message["tool_calls"] = [
                {"id": b.id, "type": "function", "function": {"name": b.name, "arguments": b.input}}
                for b in calls
            ]
        if parts or calls or not results:
            yield message


class Tool(Body):
    type: Literal["custom"] = "custom"  # so that a hosted tool is refused by its type
    name: str
    description: str = ""
    input_schema: Json
    input_examples: list[Json] = Field(default_factory=list)
    strict: bool = False

    def function(self) -> Json:
        examples = (json.dumps(example, ensure_ascii=False) for example in self.input_examples)
        description = "\nExample: ".join((self.description, *examples))
        function = {"name": self.name, "description": description, "parameters": self.input_schema}
        return function | {"strict": True} if self.strict else function


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: str | None = None
    budget_tokens: int | None = None
    display: str | None = None


class OutputConfig(Body):
    unsupported: ClassVar = {"task_budget": ()}

    effort: str | None = None
    format: OutputFormat | None = None


class ContextEdit(Body):
    # Claude Code always sends this one. What thinking stays is up to the chat template.
    type: Literal["clear_thinking_20251015"]


class ContextManagement(Body):
    edits: list[ContextEdit] = Field(default_factory=list)


class CountBody(ChatOptions):
    unsupported: ClassVar = {
        "mcp_servers": ([],),
        "resumption": ({"type": "disabled"},),
        **dict.fromkeys(("container", "compaction", "thread", "session_id"), ()),
    }

    model: str | None = None
    messages: list[InputMessage] = Field(min_length=1)
    system: str | list[Json] = ""
    tools: list[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    context_management: ContextManagement = ContextManagement()

    def chat(self) -> Chat:
        system = content_text(self.system)
        opening = [{"role": "system", "content": system}] if system else []
        messages, choice = [*opening, *_plain(self.messages)], self.tool_choice
        thinks = self.thinking.type != "disabled" if self.thinking.type else None
        last = messages[-1]
        return Chat(
            messages=without_billing_header(messages),
            tools=[{"type": "function", "function": tool.function()} for tool in self.tools],
            tool_choice=choice.type if choice.type in ("auto", "none") else "required",
            allowed_tools=[choice.name] if choice.type == "tool" else None,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            continue_final_message=last["role"] == "assistant" and "tool_calls" not in last,
            **self.chat_options(self.output_config.effort, thinks, self.thinking.budget_tokens),
        )


class MessageBody(CountBody, SamplingFields):
    max_tokens: int
    stream: bool = False
    stop_sequences: list[str] | None = None
    output_format: OutputFormat | None = None  # its earlier name

    def sampling_params(self) -> SamplingParams:
        format = self.output_config.format or self.output_format
        return self.settings(self.max_tokens, format, stop=self.stop_sequences)
