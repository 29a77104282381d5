"""Puts the routes together, and runs them until a signal comes."""

import asyncio
import difflib
import signal
import socket
from collections.abc import Callable
from pathlib import Path

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from fastapi.routing import APIRoute
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Scope

from warmline.errors import EngineError, InputError, StorageError
from warmline.server import adapters, embeddings, infill, information, scoring, sessions
from warmline.server.anthropic import messages
from warmline.server.failures import Failure
from warmline.server.guard import Access, guarded
from warmline.server.ollama import generation, models
from warmline.server.openai import chat_completions, completions, responses
from warmline.server.request_log import logged
from warmline.server.service import Service
from warmline.server.wire import failure_response, refuse_odd_numbers

PAGE = Path(__file__).with_name("page")
# Even if a model's output were taken for markup, it could load and run nothing.
PAGE_POLICY = "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'"
ROUTERS = [
    api.router
    for api in (
        chat_completions,
        completions,
        responses,
        messages,
        infill,
        embeddings,
        scoring,
        generation,
        models,
        sessions,
        adapters,
        information,
    )
]


def make_app(service: Service) -> ASGIApp:
    app = FastAPI(
        title="Warmline", docs_url=None, redoc_url=None, dependencies=[Depends(refuse_odd_numbers)]
    )
    app.state.service = service
    for router in ROUTERS:
        app.include_router(router)
    app.mount("/page", StaticFiles(directory=PAGE))
    page = (PAGE / "index.html").read_bytes()

    @app.head("/", include_in_schema=False)  # by which Ollama's command finds its server
    @app.get("/", include_in_schema=False)
    async def chat_page() -> Response:
        return HTMLResponse(page, headers={"content-security-policy": PAGE_POLICY})

    async def on_error(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException) and error.status_code in (404, 405):
            error = _no_route(error.status_code, request.method, request.scope["path"])
        return failure_response(error, request.scope)

    expected = (
        Failure,
        InputError,
        EngineError,
        StorageError,
        RequestValidationError,
        HTTPException,
    )
    for kind in (*expected, Exception):
        app.add_exception_handler(kind, on_error)
    return app


def _no_route(status: int, method: str, path: str) -> Failure:
    """Most often a base URL has one `/v1` too many or too few, so the nearest route is named."""
    routes = [
        f"{verb} {route.path_format}"
        for router in ROUTERS
        for route in router.routes
        if isinstance(route, APIRoute) and route.include_in_schema
        for verb in route.methods or ()
    ]
    asked = f"{method} {path[:200]}"
    (nearest,) = difflib.get_close_matches(asked, routes, n=1, cutoff=0)
    return Failure(status, f"there is no route {asked}; the nearest is {nearest}", "unknown_url")


class DrainingServer(uvicorn.Server):
    def __init__(
        self,
        app: ASGIApp,
        access: Access,
        drain_seconds: int,
        fail_all: Callable[[Exception], None],
        on_status: Callable[[int], None] = lambda _: None,
    ) -> None:
        """`fail_all` ends the requests that are left when the time to drain is up."""
        self._fail_all, self._drain_seconds = fail_all, drain_seconds
        config = uvicorn.Config(
            logged(guarded(app, access, self._disconnect), on_status),
            log_level="warning",
            lifespan="off",
            ws="none",
            timeout_keep_alive=75,  # longer than clients keep a connection, so that they close it
            timeout_graceful_shutdown=drain_seconds + 10,  # for the last step, and the errors
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        ending = asyncio.create_task(self._end_stragglers())
        await super().shutdown(sockets)
        ending.cancel()

    async def _end_stragglers(self) -> None:
        await asyncio.sleep(self._drain_seconds)
        self._fail_all(Failure(503, "the server is shutting down", "shutting_down"))
        while True:  # a client that is not reading would never take its error
            await asyncio.sleep(1)
            for connection in list(self.server_state.connections):
                if connection.transport.get_write_buffer_size():
                    connection.transport.abort()

    def _disconnect(self, scope: Scope) -> None:
        for connection in list(self.server_state.connections):
            if getattr(connection, "scope", None) is scope:
                connection.transport.abort()


def serve_until_signal(server: uvicorn.Server, listener: socket.socket) -> None:
    """On SIGTERM or Ctrl-C, stops accepting, lets requests finish, and returns."""
    # uvicorn raises the signal again afterwards, which would skip the caller's clean-up.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    server.run([listener])
