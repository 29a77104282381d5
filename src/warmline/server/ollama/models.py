"""Ollama's routes that list, describe, pull and delete models."""

import asyncio
import threading
from collections.abc import AsyncGenerator
from contextlib import suppress

from fastapi import APIRouter, Response
from pydantic import AliasChoices, Field

from warmline.backends.packed_file import delete_stale
from warmline.errors import InputError
from warmline.runtime.config import RuntimeConfig
from warmline.server.catalog import Choice
from warmline.server.failures import Failure
from warmline.server.ollama.descriptions import listed, shown, timestamp
from warmline.server.served import Caller, Calling
from warmline.server.service import Service
from warmline.server.wire import Body, Json, JsonLines, json_response
from warmline.weights.sources.inventory import find_removable, remove, stored_as, stored_models
from warmline.weights.sources.locate import locate_on_hub
from warmline.weights.sources.selection import select_anything

# Clients turn features on by it, so this is the release of Ollama whose API is followed.
API_VERSION = "0.13.0"
PROGRESS_SECONDS = 0.2

router = APIRouter(prefix="/api")


class Named(Body):
    model: str = Field(validation_alias=AliasChoices("model", "name"))


class Pull(Named):
    stream: bool = True


@router.get("/version")
async def version() -> Response:
    return json_response({"version": API_VERSION})


@router.get("/tags")
async def tags(caller: Calling) -> Response:
    await caller.service.catalog.refresh()
    return json_response({"models": await _listed(caller.service.catalog.choices())})


@router.get("/ps")
async def loaded_models(caller: Calling) -> Response:
    residents = caller.service.pool.loaded
    entries = await _listed([Choice(each.model.name, each.model) for each in residents])
    for entry, resident in zip(entries, residents, strict=True):
        plan = resident.loaded and resident.loaded.plan
        on_gpu = plan.memory.total if plan and plan.options.device == "cuda" else 0
        entry |= {
            "size": on_gpu or resident.size,
            "size_vram": on_gpu,
            "expires_at": timestamp(resident.expires_at),
            "context_length": resident.model.context_length,
            "requests": resident.leases,
        }
    return json_response({"models": entries})


@router.post("/show")
async def show(body: Named, caller: Calling) -> Response:
    choice = await caller.service.catalog.find(body.model)
    plan = await caller.service.pool.plan_of(choice.base)
    return json_response(await asyncio.to_thread(lambda: shown(choice, plan, stored_models())))


@router.post("/pull")
async def pull(body: Pull, caller: Calling) -> Response:
    _check_allowed(caller)
    statuses = _pull(caller.service, body.model)
    if body.stream:
        return JsonLines(statuses)
    return json_response([status async for status in statuses][-1])


@router.delete("/delete")
async def delete(body: Named, caller: Calling) -> Response:
    _check_allowed(caller)
    service, stored = caller.service, await asyncio.to_thread(stored_models)
    choice = service.catalog.get(body.model)
    own = choice and not choice.adapter and stored_as(choice.base.source, stored)
    found = find_removable(own or body.model, stored)
    for model in service.catalog.models:
        if stored_as(model.source, stored) == found:
            service.catalog.remove(model)
            service.pool.expire(model)  # requests that are running have its weights mapped
    await asyncio.to_thread(remove, found, stored)
    folder = RuntimeConfig.resolve(service.config.options).packed_weights_folder
    await asyncio.to_thread(delete_stale, folder)
    return Response()


async def _listed(choices: list[Choice]) -> list[Json]:
    def describe() -> list[Json]:
        stored = stored_models()
        return [listed(choice, stored) for choice in choices]

    return await asyncio.to_thread(describe)


async def _pull(service: Service, name: str) -> AsyncGenerator[Json, None]:
    yield {"status": "pulling manifest"}
    # Apps pull before each use, and a model from Ollama's store has no copy on the hub.
    if "/" not in name and service.catalog.get(name):
        yield {"status": "success"}
        return
    latest: dict[str, Json] = {}
    has_left = threading.Event()

    def report(file: str, completed: int, total: int) -> None:
        if has_left.is_set():
            raise InputError("the client left")
        counts = {"digest": file, "total": total, "completed": completed}
        latest[file] = {"status": f"pulling {file}"} | counts

    location = await asyncio.to_thread(locate_on_hub, name, select_anything, is_update=True)
    try:
        if location.download:
            download = asyncio.ensure_future(asyncio.to_thread(location.download.run, report))
            download.add_done_callback(lambda done: done.cancelled() or done.exception())
            while not download.done() or latest:
                with suppress(TimeoutError):
                    await asyncio.wait_for(asyncio.shield(download), PROGRESS_SECONDS)
                for file in list(latest):
                    yield latest.pop(file)
            download.result()
    finally:
        has_left.set()
    await service.catalog.refresh()
    if found := stored_as(str(location.path), await asyncio.to_thread(stored_models)):
        service.catalog.add(found)
        pulled = service.catalog.get(found.name)
        if pulled and not service.catalog.get(name):  # ORG/REPO, for its default quantisation
            pulled.base.names = [*pulled.base.names, name]
    yield {"status": "success"}


def _check_allowed(caller: Caller) -> None:
    if not caller.service.config.enable_model_admin:
        raise Failure(403, "this route is off; start the server with --enable-model-admin")
    caller.user.require_admin("pull and delete models")
