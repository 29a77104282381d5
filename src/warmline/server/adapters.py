"""Loads and unloads adapters while serving, by vLLM's routes."""

import asyncio
from dataclasses import replace
from pathlib import Path

from fastapi import APIRouter, Response

from warmline.errors import InputError, NotFoundError
from warmline.server.failures import Failure
from warmline.server.served import Caller, Calling
from warmline.server.service import Service
from warmline.server.wire import Body, json_response

router = APIRouter(prefix="/v1")


class Unload(Body):
    lora_name: str


class Load(Unload):
    lora_path: str
    model: str | None = None  # the base model; the first by default


@router.post("/load_lora_adapter")
async def load_adapter(body: Load, caller: Calling) -> Response:
    _check_allowed(caller)
    await load(caller.service, body)
    return json_response({"id": body.lora_name, "object": "model"})


@router.post("/unload_lora_adapter")
async def unload_adapter(body: Unload, caller: Calling) -> Response:
    _check_allowed(caller)
    await unload(caller.service, body.lora_name)
    return json_response({"id": body.lora_name, "object": "model", "deleted": True})


async def load(service: Service, body: Load) -> None:
    base, name = (await service.catalog.find(body.model)).base, body.lora_name
    for taken in service.catalog.choices():
        if taken.name == name and not (taken.adapter and taken.base is base):
            whose = f"an adapter of {taken.base.name}" if taken.adapter else "the base model's name"
            raise InputError(f"{name!r} is {whose}, so this adapter can't have it")
    folder = _inside(service.config.lora_dir, body.lora_path)
    resident, loaded = await service.pool.acquire(base)
    try:
        adapter = await asyncio.to_thread(loaded.plan.adapter_loader.load, name, folder)
        memory = loaded.plan.memory_with((loaded.adapters.by_name | {name: adapter}).values())
        await service.pool.resize(resident, loaded.plan, memory)
        await asyncio.to_thread(loaded.adapters.add, adapter)
    finally:
        service.pool.release(resident)


async def unload(service: Service, name: str) -> None:
    choice = service.catalog.get(name)
    if not (choice and choice.adapter):
        raise NotFoundError(f"there is no adapter {name!r:.200}")
    base = choice.base
    if base in service.pool.residents:
        resident, loaded = await service.pool.acquire(base)
        try:
            await asyncio.to_thread(loaded.adapters.unload, choice.adapter)
        finally:
            service.pool.release(resident)
    else:
        kept = {n: at for n, at in (base.options.lora_modules or {}).items() if n != choice.adapter}
        base.options = replace(base.options, lora_modules=kept)
    service.metrics.forget_adapter(choice.adapter)


def _check_allowed(caller: Caller) -> None:
    caller.user.require_admin("load and unload adapters")
    if caller.service.config.lora_dir is None:
        raise Failure(403, "this route is off; start the server with --lora-dir")


def _inside(allowed: Path | None, path: str) -> Path:
    try:
        folder = allowed and (allowed / path).resolve()
        if allowed and folder and folder.is_relative_to(allowed.resolve()) and folder.is_dir():
            return folder
    except (OSError, ValueError, RuntimeError):  # too long, NUL, or a loop of links
        pass
    # One message for all, so that a client can't learn what exists elsewhere.
    raise InputError("lora_path must be a folder inside the server's --lora-dir")
