"""What the routes share: the model under its served names, and the running of requests."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple

import fastapi

from warmline.chat.reply import Delta
from warmline.chat.turn import Turn
from warmline.engine.request import Request
from warmline.errors import InputError
from warmline.outputs import CompletionOutput, RequestOutput
from warmline.runtime.loaded_model import LoadedModel
from warmline.server.background import BackgroundResponses
from warmline.server.failures import Failure
from warmline.server.metrics import Metrics
from warmline.server.preparation import PreparationPools
from warmline.server.wire import T, off_loop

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


class Model(NamedTuple):
    name: str
    adapter: str | None


class Served:
    def __init__(
        self, loaded: LoadedModel, names: Sequence[str], lora_dir: Path | None = None
    ) -> None:
        self.loaded, self.names = loaded, list(names)
        self.lora_dir = lora_dir.resolve() if lora_dir else None
        self.background = BackgroundResponses(loaded.sessions)
        self.preparation = PreparationPools()
        self.started = int(time.time())
        self.metrics = Metrics(loaded, self.names[0], self.preparation)
        for name in loaded.adapters.by_name:
            self.check_adapter_name(name)

    def check_adapter_name(self, name: str) -> None:
        if name in self.names:
            raise InputError(f"{name!r} is the base model's name, so an adapter can't have it")

    def pick(self, asked: str | None) -> Model:
        if not asked or asked in self.names:
            return Model(asked or self.names[0], None)
        if asked not in self.loaded.adapters.by_name:
            raise Failure(
                404,
                f"the model {asked!r:.200} does not exist; this server has {self.names[0]!r}",
                "model_not_found",
                "model",
            )
        return Model(asked, asked)

    async def run(
        self, requests: list[Request], usage: Usage
    ) -> AsyncGenerator[RequestOutput, None]:
        try:
            async with aclosing(self.loaded.run_async(requests)) as outputs:
                async for output in outputs:
                    self.metrics.record(output, usage.generated[output.request_id])
                    usage.add(output)
                    yield output
        finally:
            generated = sum(
                len(choice.sequence.tokens) - len(request.prompt_tokens)
                for request in requests
                for choice in request.choices
            )
            self.metrics.record_unread(generated - usage.completion_tokens)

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


async def _served(request: fastapi.Request) -> Served:
    served: Served = request.app.state.served
    return served


Server = Annotated[Served, fastapi.Depends(_served)]


async def prepare(request: fastapi.Request, make: Callable[[], T]) -> T:
    """Runs `make`, which renders, tokenizes or compiles what the request sent, in a thread."""
    pools = (await _served(request)).preparation
    return await pools.run(make, await request.json(), len(await request.body()))
