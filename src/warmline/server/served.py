"""What a route is given: its caller, and a lease on the model that the request names."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated

import fastapi

from warmline.chat.reply import Delta
from warmline.chat.turn import Turn
from warmline.engine.request import Request
from warmline.outputs import CompletionOutput, RequestOutput
from warmline.runtime.loaded_model import LoadedModel
from warmline.runtime.option_values import parse_duration
from warmline.server.catalog import Choice
from warmline.server.model_pool import Resident
from warmline.server.request_log import record_of
from warmline.server.service import Service
from warmline.server.users import user_of
from warmline.server.wire import Json, T, off_loop
from warmline.storage.database import DEFAULT_USER

MAX_SEQUENCES = 256  # in one HTTP request: prompts times n
MAX_LOGPROBS = 20


@dataclass
class Usage:
    """Grows as outputs are read."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated: Counter[str] = field(default_factory=Counter)  # by request id

    @property
    def completion_tokens(self) -> int:
        return self.generated.total()

    def add(self, output: RequestOutput) -> None:
        if output.request_id not in self.generated:
            self.prompt_tokens += len(output.prompt_token_ids)
            self.cached_tokens += output.num_cached_tokens
        self.generated[output.request_id] += sum(len(reply.token_ids) for reply in output.outputs)


class Caller:
    """One HTTP request's view of the server. Its `sessions` are its user's alone."""

    def __init__(self, request: fastapi.Request, leases: ExitStack) -> None:
        self.service: Service = request.app.state.service
        self.user, self.record = user_of(request.scope), record_of(request.scope)
        self.sessions = self.service.host.sessions.of(self.user.name)
        self._leases = leases

    async def lease(
        self, name: str | None, keep_alive: object = None, wants_vectors: bool | None = None
    ) -> "Served":
        """Waits for the model, which then stays loaded until the reply has been sent."""
        seconds = None if keep_alive is None else parse_duration("keep_alive", keep_alive)
        choice, pool = await self.service.catalog.find(name), self.service.pool
        self.record.model, self.record.adapter, asked = (
            choice.base.name,
            choice.adapter,
            time.monotonic(),
        )
        self.service.metrics.add_model(choice.base)
        resident, loaded = await pool.acquire(choice.base, wants_vectors)
        self._leases.callback(pool.release, resident)
        self.record.load_seconds = time.monotonic() - asked
        if seconds is not None and self.user.is_admin:
            resident.keep_alive = seconds
        return Served(self, choice, resident, loaded)


class Served:
    def __init__(
        self, caller: Caller, model: Choice, resident: Resident, loaded: LoadedModel
    ) -> None:
        self.model, self.resident, self.loaded = model, resident, loaded
        self.sessions, self.record = caller.sessions, caller.record
        self.background = caller.service.background
        self._user, self._service = caller.user.name, caller.service

    def hold(self) -> Callable[[], None]:
        """Keeps the model loaded after the reply, until the result is called."""
        self._service.pool.hold(self.resident)
        return partial(self._service.pool.release, self.resident)

    async def run(
        self, requests: list[Request], usage: Usage
    ) -> AsyncGenerator[RequestOutput, None]:
        """Every route's requests pass here, so none can hit another user's cache."""
        metrics, model, record = self._service.metrics, self.model.base.name, self.record
        if self._user != DEFAULT_USER:
            for request in requests:
                request.assign_to(self._user)
        try:
            async with aclosing(self.loaded.run_async(requests)) as outputs:
                async for output in outputs:
                    metrics.record(model, output, usage.generated[output.request_id])
                    usage.add(output)
                    if record.first_token_seconds is None and output.metrics.first_token_time:
                        record.first_token_seconds = (
                            output.metrics.first_token_time - record.started
                        )
                    yield output
        finally:
            generated = sum(
                len(choice.sequence.tokens) - len(request.prompt_tokens)
                for request in requests
                for choice in request.choices
            )
            metrics.record_unread(model, generated - usage.completion_tokens)
            record.prompt_tokens = sum(len(request.prompt_tokens) for request in requests)
            record.cached_tokens, record.output_tokens = usage.cached_tokens, generated

    async def converse(
        self, turn: Turn, usage: Usage, saves: bool = True
    ) -> AsyncGenerator[tuple[CompletionOutput, list[Delta]], None]:
        """Each piece of each reply. A stored turn is on disk before its last piece is given."""
        async with aclosing(self.run([turn.request], usage)) as outputs:
            async for output in outputs:
                pieces = [
                    (piece, await off_loop(turn.may_block, turn.read, piece))
                    for piece in output.outputs
                ]
                if output.finished and saves:
                    await asyncio.to_thread(turn.save)
                for piece in pieces:
                    yield piece


async def _caller(request: fastapi.Request) -> AsyncGenerator[Caller, None]:
    caller = Caller(request, leases := ExitStack())
    fields = await _fields(request)
    if caller.service.config.truncate:  # the route's body is validated from this same object
        name, value = ("truncate", True) if _is_ollamas(request) else ("truncation", "auto")
        if fields.get(name) is None:
            fields[name] = value
    with leases:
        yield caller


Calling = Annotated[Caller, fastapi.Depends(_caller)]


def _leasing(wants_vectors: bool | None) -> Callable[[fastapi.Request, Caller], Awaitable[Served]]:
    async def lease(request: fastapi.Request, caller: Calling) -> Served:
        fields = await _fields(request)
        name = fields.get("model") or request.query_params.get("model")
        id = fields.get("session_id")
        if not name and isinstance(id, str) and request.scope["path"] == "/v1/chat/completions":
            session = await asyncio.to_thread(caller.sessions.transcripts.get, id)
            is_served = session.model and caller.service.catalog.get(session.model)
            name = session.adapter or (session.model if is_served else None)
        renders_chat = wants_vectors is None and "messages" in fields  # as /tokenize may
        return await caller.lease(
            name if isinstance(name, str) else None,  # others are refused with the rest of the body
            fields.get("keep_alive"),
            False if renders_chat else wants_vectors,
        )

    return lease


Server = Annotated[Served, fastapi.Depends(_leasing(None))]
TextServer = Annotated[Served, fastapi.Depends(_leasing(wants_vectors=False))]
PoolingServer = Annotated[Served, fastapi.Depends(_leasing(wants_vectors=True))]


async def _fields(request: fastapi.Request) -> Json:
    has_body = request.method == "POST" and await request.body()
    return fields if has_body and isinstance(fields := await request.json(), dict) else {}


def _is_ollamas(request: fastapi.Request) -> bool:
    return str(request.scope["path"]).startswith("/api/")


async def prepare(request: fastapi.Request, make: Callable[[], T]) -> T:
    """Runs `make`, which renders, tokenizes or compiles what the request sent, in a thread."""
    service: Service = request.app.state.service
    body, size = await request.json(), len(await request.body())
    return await service.preparation.run(make, body, size, record_of(request.scope).model or "")
