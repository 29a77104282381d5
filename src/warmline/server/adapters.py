"""Loads and unloads adapters while serving, by vLLM's routes."""

from pathlib import Path

from fastapi import APIRouter, Response

from warmline.errors import InputError
from warmline.server.failures import Failure
from warmline.server.served import Served, Server
from warmline.server.wire import Body, json_response

router = APIRouter(prefix="/v1")


class Unload(Body):
    lora_name: str


class Load(Unload):
    lora_path: str


@router.post("/load_lora_adapter")
def load_adapter(body: Load, served: Server) -> Response:
    allowed = _allowed_folder(served)
    served.check_adapter_name(body.lora_name)
    try:
        folder = (allowed / body.lora_path).resolve()
        is_allowed = folder.is_relative_to(allowed) and folder.is_dir()
    except (OSError, ValueError, RuntimeError):  # too long, NUL, or a loop of links
        is_allowed = False
    # One message for both, so that a client can't learn what exists elsewhere.
    if not is_allowed:
        raise InputError("lora_path must be a folder inside the server's --lora-dir")
    served.loaded.adapters.load(body.lora_name, folder)
    return json_response({"id": body.lora_name, "object": "model"})


@router.post("/unload_lora_adapter")
def unload_adapter(body: Unload, served: Server) -> Response:
    _allowed_folder(served)
    served.loaded.adapters.unload(body.lora_name)
    served.metrics.forget_adapter(body.lora_name)
    return json_response({"id": body.lora_name, "object": "model", "deleted": True})


def _allowed_folder(served: Served) -> Path:
    if served.lora_dir is None:
        raise Failure(403, "this route is off; start the server with --lora-dir")
    return served.lora_dir
