"""How bodies are read and replies are sent."""

import asyncio
import json
import math
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, model_validator
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from warmline.server.failures import Failure, refuse
from warmline.server.request_log import record_of

KEEP_ALIVE_SECONDS = 5.0

Json = dict[str, Any]
T = TypeVar("T")


def _stop_at_first_error(schema: object) -> None:
    """Otherwise pydantic keeps an error per item and union member: gigabytes for a long list."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        schema = list(schema.values())
    for part in schema if isinstance(schema, list | tuple) else ():
        _stop_at_first_error(part)


class Body(BaseModel):
    """Null means absent. Unknown fields pass, but not known ones that can't be honoured."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    # Fields that are refused, each with the values that ask for nothing and so pass.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        for name, harmless in cls.unsupported.items():
            if fields.get(name) not in (None, *harmless):
                raise refuse(name)
        return {name: value for name, value in fields.items() if value is not None}

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        _stop_at_first_error(schema := handler(source))
        return schema


async def refuse_odd_numbers(request: Request) -> None:
    """Python's reader takes NaN and infinities, which could not be sent back."""
    if request.method == "POST" and await request.body():
        try:
            json.dumps(await request.json(), allow_nan=False)  # which the route has read already
        except ValueError:
            raise Failure(400, "the body has a number that is NaN or infinite") from None


def json_response(
    body: object, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    # As ASCII, which can carry any string that a client sent.
    return Response(json.dumps(body), status, headers, "application/json")


async def off_loop(is_slow: bool, function: Callable[..., T], *arguments: object) -> T:
    """Slow work on the event loop would hold up every client. Quick work is not worth a thread."""
    return await asyncio.to_thread(function, *arguments) if is_slow else function(*arguments)


async def choices_response(body: Json) -> Response:
    """Encoded a choice at a time, since `json.dumps` holds the GIL until it returns."""

    def encode() -> str:
        rest = json.dumps({name: value for name, value in body.items() if name != "choices"})
        return f'{rest[:-1]}, "choices": [{", ".join(map(json.dumps, body["choices"]))}]}}'

    is_large = any(choice["logprobs"] for choice in body["choices"])
    return Response(await off_loop(is_large, encode), media_type="application/json")


def failure_response(error: Exception, scope: Scope) -> Response:
    failure, path = Failure.of(error), scope["path"]
    record_of(scope).error = failure.code
    headers = {"retry-after": "1"} if failure.status in (429, 503) else {}
    return json_response(failure.body(path), failure.status, headers)


def late_failure(error: Exception, scope: Scope) -> Failure:
    """In mid-stream, where only the log can still be given its status."""
    failure, record = Failure.of(error), record_of(scope)
    record.error, record.late_status = failure.code, failure.status
    return failure


def event(data: Json) -> str:
    """Named after its `type`, if it has one."""
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data, separators=(',', ':'))}\n\n"


class JsonLines(Response):
    """Ollama's streams."""

    def __init__(self, lines: AsyncGenerator[Json, None]) -> None:
        super().__init__()
        self._lines = lines

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(line: Json) -> None:
            body = f"{json.dumps(line)}\n".encode()
            await send({"type": "http.response.body", "body": body, "more_body": True})

        headers = [(b"content-type", b"application/x-ndjson"), (b"x-accel-buffering", b"no")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async with aclosing(self._lines):
                async for line in self._lines:
                    await write(line)
        except Exception as error:
            await write(late_failure(error, scope).body(scope["path"]))
        await send({"type": "http.response.body", "body": b""})


class EventStream(Response):
    """Server-sent events, kept alive through a long prefill or a long call.

    A comment does that, or `idle`'s event, for clients whose timeouts count only events.
    """

    def __init__(
        self,
        events: AsyncGenerator[Json, None],
        end: str = "",
        failed: Callable[[Failure], Json] | None = None,
        idle: Callable[[], Json] | None = None,
    ) -> None:
        super().__init__()
        self._events, self._end, self._failed, self._idle = events, end, failed, idle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        silent_since = time.monotonic()

        async def write(text: str, more: bool = True) -> None:
            nonlocal silent_since
            silent_since = math.inf  # a client that is slow to read needs no keep-alive
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
            silent_since = time.monotonic()

        async def keep_alive() -> None:
            while True:
                left = silent_since + KEEP_ALIVE_SECONDS - time.monotonic()
                if left > 0:
                    await asyncio.sleep(min(left, KEEP_ALIVE_SECONDS))
                else:
                    await write(event(self._idle()) if self._idle else ": keep-alive\n\n")

        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        heartbeat, last = asyncio.create_task(keep_alive()), self._end
        try:
            async with aclosing(self._events):
                async for data in self._events:
                    await write(event(data))
        except Exception as error:
            failure = late_failure(error, scope)
            last = (
                event(self._failed(failure) if self._failed else failure.body(scope["path"])) + last
            )
        finally:
            heartbeat.cancel()
        await write(last, more=False)
