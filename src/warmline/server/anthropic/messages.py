"""Anthropic's /v1/messages."""

import json
from base64 import b64encode
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from fastapi import APIRouter, Request, Response

from warmline.chat.prompt import prompt_tokens
from warmline.chat.reply import Part
from warmline.chat.turn import Turn
from warmline.outputs import CompletionOutput
from warmline.server.anthropic.messages_input import SIGNATURE_PREFIX, CountBody, MessageBody
from warmline.server.served import Served, TextServer, Usage, prepare
from warmline.server.wire import EventStream, Json, json_response

router = APIRouter()

_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: CountBody, served: TextServer, request: Request) -> Response:
    tokens = await prepare(request, lambda: prompt_tokens(served.loaded, body.chat()))
    return json_response({"input_tokens": len(tokens)})


@router.post("/v1/messages")
async def create_message(body: MessageBody, served: TextServer, request: Request) -> Response:
    message = await prepare(request, partial(_Message, served, body))
    if body.stream:
        return EventStream(message.events(), idle=lambda: {"type": "ping"})
    return json_response(await message.whole())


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
        content = [*map(self._whole_block, self._turn.replies[0].parts)]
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
                        # SDKs complete partial JSON, which would pass a cut call off as whole.
                        shown = "{" if part.is_cut else text
                        yield _block_event("delta", index, delta={"type": kind, key: shown})
        for event in self._close(index):
            yield event
        yield {"type": "message_delta", "delta": stop, "usage": self._usage_body()}
        yield {"type": "message_stop"}

    def _omits(self, part: Part) -> bool:
        return self._omits_thinking and part.kind == "reasoning"

    def _whole_block(self, part: Part) -> Json:
        block = _block(part, "" if self._omits(part) else part.text)
        if part.kind == "reasoning":
            return block | self._signature(part)
        is_whole_call = part.kind == "call" and not part.is_cut
        return block | {"input": json.loads(part.text)} if is_whole_call else block

    def _signature(self, part: Part) -> Json:
        """Never empty: pydantic-ai would take the thinking for another provider's, and move it."""
        carried = part.text if self._omits(part) else ""
        return {"signature": SIGNATURE_PREFIX + b64encode(carried.encode()).decode()}

    def _close(self, index: int) -> Iterator[Json]:
        if index < 0:
            return
        if (part := self._turn.replies[0].parts[index]).kind == "reasoning":
            delta = {"type": "signature_delta"} | self._signature(part)
            yield _block_event("delta", index, delta=delta)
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
