"""Anthropic's /v1/messages."""

from base64 import b64encode
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial

from fastapi import APIRouter, Request, Response

from warmline.chat.prompt import prompt_tokens
from warmline.chat.reply import Part
from warmline.chat.turn import Turn
from warmline.inputs.model_json import read_model_json
from warmline.outputs import CompletionOutput
from warmline.server.anthropic.messages_input import SIGNATURE_PREFIX, CountBody, MessageBody
from warmline.server.served import Served, Server, Usage, prepare
from warmline.server.wire import EventStream, Json, json_response

router = APIRouter()

_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: CountBody, served: Server, request: Request) -> Response:
    tokens = await prepare(request, lambda: prompt_tokens(served.loaded, body.chat()))
    return json_response({"input_tokens": len(tokens)})


@router.post("/v1/messages")
async def create_message(body: MessageBody, served: Server, request: Request) -> Response:
    message = await prepare(request, partial(_Message, served, body))
    return EventStream(message.events()) if body.stream else json_response(await message.whole())


class _Message:
    def __init__(self, served: Served, body: MessageBody) -> None:
        model = served.model
        chat = replace(body.chat(), adapter=model.adapter)
        self._turn = Turn(served.loaded, chat, body.sampling_params(), is_streamed=body.stream)
        self._served, self._usage = served, Usage()
        self._omits_thinking = body.thinking.display == "omitted"
        id = f"msg_{self._turn.request.id}"
        self._head: Json = {"id": id, "type": "message", "role": "assistant", "model": model.name}
        if chat.truncate:
            self._head["dropped_messages"] = self._turn.request.options.dropped_messages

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
            is_capped = self._usage.completion_tokens == self._turn.request.params.max_tokens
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
    with suppress(ValueError):
        if isinstance(arguments := read_model_json(part.text), dict):
            return block | {"input": arguments}
    # `input` can't hold broken JSON. The stop reason explains a call that was cut short.
    is_cut = output.finish_reason == "length"
    return block if is_cut else {"type": "text", "text": f"{part.name}({part.text})"}
