"""Anthropic's /v1/messages."""

import asyncio
import json
from base64 import b64decode, b64encode
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from dataclasses import replace
from itertools import groupby
from typing import ClassVar, Literal

from fastapi import APIRouter, Response
from pydantic import Field

from warmline.chat.conversation import Chat
from warmline.chat.reply import Part
from warmline.chat.turn import Turn, prompt_tokens
from warmline.errors import InputError
from warmline.outputs import CompletionOutput
from warmline.sampling_params import SamplingParams
from warmline.server.failures import refuse
from warmline.server.openai_fields import OutputFormat, TopP
from warmline.server.served import Served, Server, Usage
from warmline.server.wire import Body, EventStream, Json, json_response
from warmline.text.chat_template import content_text

router = APIRouter()

# Claude Code starts the system prompt with this. It changes each time, and would defeat the cache.
BILLING_HEADER = "x-anthropic-billing-header"
# Starts a signature that carries omitted thinking back to the model. It is encoded, not secret.
SIGNATURE_PREFIX = "warmline:"

_TEXTUAL = ("text", "document", "search_result", "tool_reference")
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class Source(Body):
    """Of a document."""

    type: Literal["text", "content"]
    data: str = ""
    content: str | list[Json] = ""


class Block(Body):
    unsupported: ClassVar = {"status": ("completed", "failed")}

    type: Literal[
        "text", "document", "search_result", "tool_reference",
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

    def as_text(self) -> str:
        if isinstance(self.citations, dict) and self.citations.get("enabled"):
            raise refuse("citations")
        source, content = self.source, self.content
        if isinstance(source, Source):
            source = source.data or content_text(source.content)
        if isinstance(content, list):
            content = "\n".join(block.as_text() for block in content)
        pieces = (self.text, self.tool_name, self.title, self.context, source, content)
        text = "\n".join(filter(None, pieces))
        return f"Error: {text}" if self.is_error or self.status == "failed" else text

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
        texts = [block.as_text() for block in blocks if block.type in _TEXTUAL]
        thoughts, calls, results = (
            [block for block in blocks if block.type == kind]
            for kind in ("thinking", "tool_use", "tool_result")
        )
        for block in results:
            yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": block.as_text()}
        message: Json = {"role": role, "content": "\n".join(texts)}
        if thoughts:
            message["reasoning_content"] = "\n".join(block.thought() for block in thoughts)
        if calls:
            message["tool_calls"] = [
                {"id": b.id, "type": "function", "function": {"name": b.name, "arguments": b.input}}
                for b in calls
            ]
        if texts or calls or not results:
            yield message


class Tool(Body):
    type: Literal["custom"] = "custom"  # so that a hosted tool is refused by its type
    name: str
    description: str = ""
    input_schema: Json
    input_examples: list[Json] = Field(default_factory=list)

    def function(self) -> Json:
        examples = (json.dumps(example, ensure_ascii=False) for example in self.input_examples)
        description = "\nExample: ".join((self.description, *examples))
        return {"name": self.name, "description": description, "parameters": self.input_schema}


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class OutputConfig(Body):
    unsupported: ClassVar = {"task_budget": ()}

    effort: str | None = None
    format: OutputFormat | None = None


class ContextEdit(Body):
    # Claude Code always sends this one. What thinking stays is up to the chat template.
    type: Literal["clear_thinking_20251015"]


class ContextManagement(Body):
    edits: list[ContextEdit] = Field(default_factory=list)


class CountBody(Body):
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
    thinking: Json = Field(default_factory=dict)
    output_config: OutputConfig = OutputConfig()
    context_management: ContextManagement = ContextManagement()
    cache_salt: str | None = None

    def chat(self) -> Chat:
        system = content_text(self.system)
        if system.startswith(BILLING_HEADER):
            system = system.partition("\n")[2]
        messages, choice = list(_plain(self.messages)), self.tool_choice
        variables: Json = {}
        if self.thinking:
            variables["enable_thinking"] = self.thinking.get("type") != "disabled"
        if self.output_config.effort:
            variables["reasoning_effort"] = self.output_config.effort
        return Chat(
            messages=[{"role": "system", "content": system}, *messages] if system else messages,
            tools=[{"type": "function", "function": tool.function()} for tool in self.tools],
            tool_choice=choice.type if choice.type in ("auto", "none") else "required",
            allowed_tools=[choice.name] if choice.type == "tool" else None,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            continue_final_message=messages[-1]["role"] == "assistant",
            variables=variables,
            cache_salt=self.cache_salt,
        )


class MessageBody(CountBody):
    max_tokens: int = Field(ge=0)
    stream: bool = False
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: TopP | None = None
    top_k: int | None = None
    output_format: OutputFormat | None = None  # its earlier name

    def sampling_params(self) -> SamplingParams:
        format = self.output_config.format or self.output_format
        return SamplingParams(
            **self.model_dump(include={"max_tokens", "temperature", "top_p", "top_k"}),
            stop=self.stop_sequences,
            structured_outputs=format.structured_outputs() if format else None,
        )


@router.post("/v1/messages/count_tokens")
def count_tokens(body: CountBody, served: Server) -> Response:
    served.pick(body.model)
    return json_response({"input_tokens": len(prompt_tokens(served.service, body.chat()))})


@router.post("/v1/messages")
async def create_message(body: MessageBody, served: Server) -> Response:
    message = await asyncio.to_thread(_Message, served, body)
    return EventStream(message.events()) if body.stream else json_response(await message.whole())


class _Message:
    def __init__(self, served: Served, body: MessageBody) -> None:
        model = served.pick(body.model)
        chat = replace(body.chat(), adapter=model.adapter)
        self._turn = Turn(served.service, chat, body.sampling_params(), is_streamed=body.stream)
        self._served, self._usage, self._max_tokens = served, Usage(), body.max_tokens
        self._omits_thinking = body.thinking.get("display") == "omitted"
        id = f"msg_{self._turn.request.id}"
        self._head: Json = {"id": id, "type": "message", "role": "assistant", "model": model.name}

    async def whole(self) -> Json:
        ((output, _),) = [piece async for piece in self._served.converse(self._turn, self._usage)]
        content = [
            _block(part, "") | _signature(part) if self._omits(part) else _whole_block(part, output)
            for part in self._turn.replies[0].parts
        ]
        return self._head | self._stop(output) | {"content": content, "usage": self._usage_body()}

    async def events(self) -> AsyncGenerator[Json, None]:
        index, stop = -1, None
        async with aclosing(self._served.converse(self._turn, self._usage)) as pieces:
            async for output, deltas in pieces:
                if stop is None:  # only now is it known how much was cached
                    empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
                    message = self._head | empty | {"usage": self._usage_body()}
                    yield {"type": "message_start", "message": message}
                stop = self._stop(output)
                for part, text, is_first in deltas:
                    if is_first:
                        for event in self._close(index):
                            yield event
                        index += 1
                        yield _block_event("start", index, content_block=_block(part, ""))
                    if not self._omits(part):
                        kind, key = _DELTAS[part.kind]
                        yield _block_event("delta", index, delta={"type": kind, key: text})
        for event in self._close(index):
            yield event
        yield {"type": "message_delta", "delta": stop, "usage": self._usage_body()}
        yield {"type": "message_stop"}

    def _omits(self, part: Part) -> bool:
        return self._omits_thinking and part.kind == "reasoning"

    def _close(self, index: int) -> Iterator[Json]:
        if index < 0:
            return
        if self._omits(part := self._turn.replies[0].parts[index]):
            yield _block_event("delta", index, delta={"type": "signature_delta"} | _signature(part))
        yield _block_event("stop", index)

    def _stop(self, output: CompletionOutput) -> Json:
        if isinstance(output.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": output.stop_reason}
        reason = "tool_use" if self._turn.replies[0].calls else "end_turn"
        if output.finish_reason == "length":
            is_capped = self._usage.completion_tokens == self._max_tokens
            reason = "max_tokens" if is_capped else "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage_body(self) -> Json:
        usage = self._usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }


def _block_event(stage: str, index: int, **fields: Json) -> Json:
    return {"type": f"content_block_{stage}", "index": index, **fields}


def _block(part: Part, text: str) -> Json:
    if part.kind == "call":
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": {}}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def _signature(part: Part) -> Json:
    return {"signature": SIGNATURE_PREFIX + b64encode(part.text.encode()).decode()}


def _whole_block(part: Part, output: CompletionOutput) -> Json:
    block = _block(part, part.text)
    if part.kind != "call":
        return block
    with suppress(ValueError, RecursionError):
        return block | {"input": json.loads(part.text)}
    # `input` can't hold broken JSON. The stop reason explains a call that was cut short.
    is_cut = output.finish_reason == "length"
    return block if is_cut else {"type": "text", "text": f"{part.name}({part.text})"}
