"""OpenAI's /v1/responses. A stored response is a transcript of its own, which children copy."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from itertools import count

from fastapi import APIRouter, Response

from warmline.chat.reply import Part
from warmline.chat.turn import Turn
from warmline.errors import NotFoundError
from warmline.server.failures import Failure, refuse
from warmline.server.openai.responses_input import ResponseBody
from warmline.server.served import Served, Server, Usage
from warmline.server.wire import EventStream, Json, json_response
from warmline.storage.transcripts import Transcript, Transcripts

router = APIRouter()

_EVENT_NAMES = {
    "text": "output_text",
    "reasoning": "reasoning_text",
    "call": "function_call_arguments",
}
_ECHOED = {
    *("instructions", "previous_response_id", "store", "tools", "tool_choice", "truncation"),
    *("parallel_tool_calls", "metadata", "max_output_tokens", "temperature", "top_p"),
}


@router.post("/v1/responses")
async def create_response(body: ResponseBody, served: Server) -> Response:
    response = await asyncio.to_thread(_Response, served, body)
    if body.stream:
        return EventStream(response.events(), failed=response.failed)
    return json_response([event async for event in response.events()][-1]["response"])


@router.get("/v1/responses/{id}")
def read_response(id: str, served: Server, stream: bool = False) -> Response:
    if stream:
        raise refuse("stream", "a stored response is read whole")
    return json_response(served.loaded.sessions.transcripts.get(id, "response").response)


@router.delete("/v1/responses/{id}")
def delete_response(id: str, served: Server) -> Response:
    served.loaded.sessions.delete(id, "response")
    return json_response({"id": id, "object": "response.deleted", "deleted": True})


class _Response:
    def __init__(self, served: Served, body: ResponseBody) -> None:
        model, loaded = served.pick(body.model), served.loaded
        id = f"resp_{uuid.uuid4().hex}"
        transcript = Transcript(id, "response")
        if body.previous_response_id is not None:
            parent = loaded.sessions.transcripts.get(body.previous_response_id, "response")
            transcript = replace(parent, id=id, revision=None)
        self._functions = body.functions()
        chat = body.chat(self._functions, partial(_stored_item, loaded.sessions.transcripts))
        self._turn = Turn(
            loaded,
            replace(chat, adapter=model.adapter),
            body.sampling_params(),
            is_streamed=body.stream,
            transcript=transcript,
            will_save=body.store,
            preface=[{"role": "system", "content": body.instructions}] if body.instructions else [],
        )
        self._served, self._body = served, body
        self._numbers = count()
        self._items: list[Json] = []  # those that are done
        self._head: Json = {
            **{name: getattr(body, name) for name in _ECHOED},
            "tools": [tool.model_dump(exclude_unset=True) for tool in body.tools],
            "text": body.text.model_dump(by_alias=True, exclude_unset=True),
            "id": id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "dropped_messages": self._turn.request.options.dropped_messages,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    async def events(self) -> AsyncGenerator[Json, None]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._head | {"status": "in_progress", "output": []})
        usage, open_part, is_cut = Usage(), None, False
        async with aclosing(self._served.converse(self._turn, usage, saves=False)) as pieces:
            async for output, deltas in pieces:
                is_cut = output.finish_reason == "length"
                for part, text, is_first in deltas:
                    if is_first:
                        for event in (*self._close(open_part, "completed"), *self._open(part)):
                            yield event
                        open_part = part
                    if text:
                        yield self._text_event(part, "delta", delta=text)
        status = "incomplete" if is_cut else "completed"
        for event in self._close(open_part, status):
            yield event
        response = self._head | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": self._items,
            "usage": self._usage(usage),
        }
        if self._body.store:
            await asyncio.to_thread(self._turn.save, response)
        yield self._event(status, response=response)

    def failed(self, failure: Failure) -> Json:
        error = {"code": "server_error", "message": failure.message}
        response = self._head | {"status": "failed", "output": self._items, "error": error}
        return self._event("failed", response=response)

    def _open(self, part: Part) -> Iterator[Json]:
        empty: Json = {"arguments": ""} if part.kind == "call" else {"content": []}
        item = self._item(part, "in_progress") | empty
        yield self._event("output_item.added", output_index=len(self._items), item=item)
        if part.kind != "call":
            yield self._event("content_part.added", **self._place(part), part=_content(part, ""))

    def _close(self, part: Part | None, status: str) -> Iterator[Json]:
        if part is None:
            return
        if part.kind == "call":
            item = self._item(part, status) | {"arguments": part.text}
            yield self._text_event(part, "done", name=item["name"], arguments=part.text)
        else:
            content = _content(part, part.text)
            item = self._item(part, status) | {"content": [content]}
            yield self._text_event(part, "done", text=part.text)
            yield self._event("content_part.done", **self._place(part), part=content)
        yield self._event("output_item.done", output_index=len(self._items), item=item)
        self._items.append(item)

    def _item(self, part: Part, status: str) -> Json:
        item: Json = {"id": self._place(part)["item_id"], "status": status}
        if part.kind == "text":
            return item | {"type": "message", "role": "assistant"}
        if part.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        item |= {"type": "function_call", "call_id": part.id, "name": part.name}
        namespace, tool = self._functions.get(part.name, (None, None))
        return item | {"name": tool.name, "namespace": namespace} if namespace and tool else item

    def _place(self, part: Part) -> Json:
        index = len(self._items)
        place = {"item_id": f"item_{index}_{self._head['id']}", "output_index": index}
        return place if part.kind == "call" else place | {"content_index": 0}

    def _text_event(self, part: Part, stage: str, **fields: object) -> Json:
        fields |= {"logprobs": []} if part.kind == "text" else {}
        return self._event(f"{_EVENT_NAMES[part.kind]}.{stage}", **self._place(part), **fields)

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _usage(self, usage: Usage) -> Json:
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._turn.reasoning_tokens()},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }


def _stored_item(transcripts: Transcripts, id: str) -> Json:
    """An item's id ends with its response's, so items need no index of their own."""
    with suppress(NotFoundError):
        response = transcripts.get(f"resp_{id.rpartition('_')[2]}", "response").response
        items: list[Json] = response["output"] if response else []
        for item in items:
            if item["id"] == id:
                return item
    raise NotFoundError(f"there is no stored item {id!r:.200}")


def _content(part: Part, text: str) -> Json:
    content: Json = {"type": _EVENT_NAMES[part.kind], "text": text}
    return content | {"annotations": []} if part.kind == "text" else content
