"""What the routes for embeddings, scores and classes share."""

import asyncio
import json
from collections.abc import Callable, Iterable
from contextlib import aclosing
from typing import Annotated, ClassVar, Literal, TypeVar

from fastapi import Request, Response
from pydantic import BeforeValidator

from warmline.pooling_params import PoolingParams
from warmline.runtime.pooling import Pooler, PoolingJob
from warmline.server.served import Served, Usage, prepare
from warmline.server.wire import Body, Json

T = TypeVar("T")
U = TypeVar("U")

MAX_INPUTS = 2048  # texts in one HTTP request


def _within_limit(inputs: object) -> object:
    if isinstance(inputs, list) and len(inputs) > MAX_INPUTS and not isinstance(inputs[0], int):
        raise ValueError(f"there are {len(inputs)} texts; send at most {MAX_INPUTS} at a time")
    return inputs


LIMITED = BeforeValidator(_within_limit)
Texts = Annotated[str | list[str], LIMITED]


class Pooled(Body):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        "messages": (),
        "truncation_side": ("right",),
        "truncation_direction": ("right", "Right"),
    }

    model: str | None = None
    truncate_prompt_tokens: int | None = None
    # Other APIs' ways to ask for -1 of that. `serve --truncate` sets one of them.
    truncate: bool = False
    truncation: Literal["auto", "disabled"] | bool = False
    use_activation: bool | None = None
    prompt_name: str | None = None
    instruction: str | None = None  # `prompt` in PoolingParams

    def params(self) -> PoolingParams:
        kept = self.truncate_prompt_tokens
        if kept is None and (self.truncate or self.truncation in (True, "auto")):
            kept = -1
        return PoolingParams(
            truncate_prompt_tokens=kept,
            use_activation=self.use_activation,
            prompt_name=self.prompt_name,
            prompt=self.instruction,
        )


async def run_job(
    http: Request, served: Served, body: Pooled, make: Callable[[Pooler], PoolingJob[T, U]]
) -> tuple[PoolingJob[T, U], Json]:
    """The finished job, and the fields that every reply has."""
    model, usage = served.model, Usage()
    pooler = Pooler(served.loaded, body.params(), model.adapter)
    job = await prepare(http, lambda: make(pooler))
    async with aclosing(served.run(job.requests, usage)) as outputs:
        async for _ in outputs:
            pass
    counts = {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.prompt_tokens}
    return job, {"id": job.requests[0].id, "model": model.name, "usage": counts}


async def list_response(fields: Json, name: str, items: Callable[[], Iterable[object]]) -> Response:
    """Encoded off the event loop and an item at a time, since `json.dumps` holds the GIL."""

    def encode() -> str:
        return f'{json.dumps(fields)[:-1]}, "{name}": [{", ".join(map(json.dumps, items()))}]}}'

    return Response(await asyncio.to_thread(encode), media_type="application/json")
