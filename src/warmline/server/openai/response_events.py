"""Generates one response of OpenAI's Responses API, as the events of its stream."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import ExitStack, aclosing
from dataclasses import replace
from itertools import count

from warmline.chat.reply import Part
from warmline.chat.turn import Turn
from warmline.errors import InputError
from warmline.server.failures import Failure
from warmline.server.openai.responses_input import Context, ResponseBody
from warmline.server.served import Served, Usage
from warmline.server.wire import Json
from warmline.storage.transcripts import Transcript

_EVENT_NAMES = {
    "text": "output_text",
    "reasoning": "reasoning_text",
    "call": "function_call_arguments",
}
_ECHOED = {
    *("instructions", "previous_response_id", "store", "tools", "tool_choice", "truncation"),
    *("parallel_tool_calls", "metadata", "max_output_tokens", "temperature", "top_p"),
    *("background", "max_tool_calls"),
}


class ResponseRun:
    def __init__(self, served: Served, body: ResponseBody) -> None:
        if body.background and not body.store:
            raise InputError("a background response must be stored, so store can't be false")
        context = Context(served, body)
        self._functions = context.functions
        self._served, self._body = served, body
        self._numbers = count()
        self._items: list[Json] = []  # those that are done
        self._head: Json = {
            **{name: getattr(body, name) for name in _ECHOED},
            "tools": [tool.model_dump(exclude_unset=True) for tool in body.tools],
            "text": body.text.model_dump(by_alias=True, exclude_unset=True),
            "id": context.transcript.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": context.model.name,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }
        transcript, transcripts = context.transcript, served.sessions.transcripts
        self.pending: Transcript | None = None  # what is stored while it runs in the background
        with ExitStack() as on_failure:
            if body.background:
                self.pending = transcripts.save(
                    replace(transcript, messages=context.messages, response=self.begun())
                )
                on_failure.callback(transcripts.delete, transcript.id, "response")
                transcript = replace(transcript, revision=self.pending.revision)
            self._turn = Turn(
                served.loaded,
                context.chat,
                body.sampling_params(),
                is_streamed=body.stream,
                transcript=transcript,
                will_save=body.store,
                preface=context.instructions,
            )
            on_failure.pop_all()
        self._head["dropped_messages"] = self._turn.request.options.dropped_messages

    def begun(self) -> Json:
        return self._head | {"status": "in_progress", "output": []}

    async def events(self) -> AsyncGenerator[Json, None]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self.begun())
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
            "usage": usage_body(usage, self._turn.reasoning_tokens()),
        }
        if self._body.store:
            await asyncio.to_thread(self._turn.save, response)
        yield self._event(status, response=response)

    def still_running(self) -> Json:
        return self._event("in_progress", response=self.begun() | {"output": self._items})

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


def usage_body(usage: Usage, reasoning_tokens: int) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


def _content(part: Part, text: str) -> Json:
    content: Json = {"type": _EVENT_NAMES[part.kind], "text": text}
    return content | {"annotations": []} if part.kind == "text" else content
