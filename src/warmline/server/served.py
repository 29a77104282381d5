"""What the routes share: the model under its served names, and the running of requests."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Annotated

import fastapi

from warmline.chat.reply import Delta
from warmline.chat.turn import Turn
from warmline.engine.request import Request
from warmline.outputs import CompletionOutput, RequestOutput
from warmline.server.failures import Failure
from warmline.server.metrics import Metrics
from warmline.service import Service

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


class Served:
    def __init__(self, service: Service, names: Sequence[str]) -> None:
        self.service, self.names = service, list(names)
        self.started = int(time.time())
        self.metrics = Metrics(service.engine.scheduler, self.names[0])

    def model_name(self, asked: str | None) -> str:
        if asked and asked not in self.names:
            raise Failure(
                404,
                f"the model {asked!r:.200} does not exist; this server has {self.names[0]!r}",
                "model_not_found",
                "model",
            )
        return asked or self.names[0]

    async def run(
        self, requests: list[Request], usage: Usage
    ) -> AsyncGenerator[RequestOutput, None]:
        async with aclosing(self.service.run_async(requests)) as outputs:
            async for output in outputs:
                self.metrics.record(self.names[0], output, usage.generated[output.request_id])
                usage.add(output)
                yield output

    async def converse(
        self, turn: Turn, usage: Usage, saves: bool = True
    ) -> AsyncGenerator[tuple[CompletionOutput, list[Delta]], None]:
        """Each piece of each reply. A stored turn is on disk before its last piece is given."""
        async with aclosing(self.run([turn.request], usage)) as outputs:
            async for output in outputs:
                pieces = [(piece, turn.read(piece)) for piece in output.outputs]
                if output.finished and saves:
                    await asyncio.to_thread(turn.save)
                for piece in pieces:
                    yield piece


async def _served(request: fastapi.Request) -> Served:
    served: Served = request.app.state.served
    return served


Server = Annotated[Served, fastapi.Depends(_served)]
