"""What every request passes before a route sees it, and the watch for a client that hangs up."""

import asyncio
import ipaddress
import re
import secrets
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warmline.server.body_limits import MAX_TEXT_BYTES, read_body
from warmline.server.failures import Failure
from warmline.server.request_log import record_of
from warmline.server.users import OPERATOR, User
from warmline.server.wire import failure_response

UNREAD_SECONDS = 60  # that a client may leave its reply unread, once the buffers are full

# These hold nothing private. The page asks for the key itself.
_OPEN_PATHS = re.compile(r"/|/health|/page/(vendor/)?[\w.]+")
# These don't count towards `max_requests`: they are cheap, and wanted most on a full server.
_UNQUEUED_PATHS = re.compile(
    r"/(de)?tokenize|/v1/(sessions.*|(un)?load_lora_adapter|responses/.*/cancel)", re.DOTALL
)
_NOBODY = User("")


@dataclass(frozen=True)
class Access:
    users: Mapping[str, User] = field(default_factory=dict)  # by key; with none, no key is needed
    is_loopback: bool = True
    allowed_origins: tuple[str, ...] = ()
    max_requests: int = 256  # running and waiting together
    metrics_key: str | None = None  # opens /metrics, and nothing else


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def guarded(app: ASGIApp, access: Access, disconnect: Callable[[Scope], None]) -> ASGIApp:
    """`disconnect` drops a request's connection, which ASGI has no message for."""
    origins = access.allowed_origins
    return CORSMiddleware(
        _Guard(app, access, disconnect),
        origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["x-request-id"],
    )


class _Guard:
    def __init__(self, app: ASGIApp, access: Access, disconnect: Callable[[Scope], None]) -> None:
        self._app, self._access, self._disconnect = app, access, disconnect
        self._requests = Counter[str]()  # by user
        self._fair_share = access.max_requests // len({*access.users.values()} or {OPERATOR})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        is_queued = scope["method"] == "POST" and not _UNQUEUED_PATHS.fullmatch(scope["path"])
        declared_bytes = int(headers.get("content-length", 0))
        # A body of many images counts as several requests, so that the queue bounds their memory.
        places = is_queued + declared_bytes // MAX_TEXT_BYTES
        try:
            user = scope["user"] = self._identify(scope["path"], headers)
            record_of(scope).user = user.name or None
            # However full others have made the queue, a user may have a fair share of it.
            is_full = self._requests.total() >= self._access.max_requests
            if places and is_full and self._requests[user.name] >= max(1, self._fair_share):
                raise Failure(429, "the queue is full; try again shortly", "queue_full")
            self._requests[user.name] += places
            try:
                if (body := await read_body(receive, declared_bytes)) is not None:
                    await self._run_until_hang_up(scope, body, receive, send)
            finally:
                self._requests[user.name] -= places
        except Failure as failure:
            await failure_response(failure, scope)(scope, receive, send)

    def _identify(self, path: str, headers: Headers) -> User:
        access, host = self._access, headers.get("host", "")
        if access.users:
            bearer = re.sub("(?i)^bearer +", "", headers.get("authorization", ""))
            given = [key.encode("latin-1") for key in (bearer, headers.get("x-api-key", ""))]
            is_scraping = access.metrics_key and path == "/metrics"
            known = {**({str(access.metrics_key): _NOBODY} if is_scraping else {}), **access.users}
            for key, user in known.items():
                if any(secrets.compare_digest(each, key.encode()) for each in given):
                    return user
            if _OPEN_PATHS.fullmatch(path):
                return _NOBODY
            raise Failure(401, "the API key is missing or wrong", "invalid_api_key")
        # With no key, only these two keep out a web page that the user happens to have open.
        if access.is_loopback and not is_loopback(re.sub(r":\d+$", "", host)):
            raise Failure(
                403, f"the host {host!r:.80} is not this machine; to use it, set --api-key"
            )
        origin = headers.get("origin")
        own = (None, f"http://{host}", f"https://{host}")
        if origin not in (*own, *access.allowed_origins) and "*" not in access.allowed_origins:
            raise Failure(403, f"the origin {origin!r:.80} is not among --allowed-origins")
        return OPERATOR

    async def _run_until_hang_up(
        self, scope: Scope, body: bytes, receive: Receive, send: Send
    ) -> None:
        # Every body here is JSON, whatever curl calls it.
        MutableHeaders(scope=scope)["content-type"] = "application/json"
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})

        async def send_unless_stalled(message: Message) -> None:
            stall = asyncio.get_running_loop().call_later(UNREAD_SECONDS, self._disconnect, scope)
            try:
                await send(message)
            finally:
                stall.cancel()

        route: asyncio.Future[None] = asyncio.ensure_future(
            self._app(scope, messages.get, send_unless_stalled)
        )
        hang_up = asyncio.ensure_future(receive())  # also once the response is complete
        hang_up.add_done_callback(lambda _: route.cancel())
        try:
            await asyncio.wait([route])
        finally:
            hang_up.cancel()
        if not route.cancelled():
            route.result()
