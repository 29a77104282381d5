"""An id for each request, and a line in the log when it ends."""

import logging
import re
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger("warmline.requests")

HUNG_UP = 499  # nginx's status for a client that left before its reply was whole
MAX_LOGGED_CHARACTERS = 2000  # of a body, which only the level DEBUG shows

_CLIENTS_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_POLLED_PATHS = ("/health", "/metrics")


@dataclass
class RequestRecord:
    """Filled in by whatever learns each thing. It holds none of a prompt or a reply."""

    started: float = field(default_factory=time.monotonic)
    user: str | None = None
    model: str | None = None
    adapter: str | None = None
    error: str | None = None  # a code, since a message may quote the request
    late_status: int | None = None  # of a failure after the reply had begun
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    load_seconds: float | None = None  # spent waiting for the model
    first_token_seconds: float | None = None


def record_of(scope: Scope) -> RequestRecord:
    record: RequestRecord = scope.setdefault("record", RequestRecord())
    return record


def logged(app: ASGIApp, on_status: Callable[[int], None]) -> ASGIApp:
    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        record, status, is_whole, body = record_of(scope), HUNG_UP, False, bytearray()
        given = Headers(scope=scope).get("x-request-id", "")
        id = given if _CLIENTS_ID.fullmatch(given) else uuid.uuid4().hex

        async def watched_receive() -> Message:
            message = await receive()
            body.extend(message.get("body", b"")[: MAX_LOGGED_CHARACTERS - len(body)])
            return message

        async def watched_send(message: Message) -> None:
            nonlocal status, is_whole
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", id.encode())]
            else:
                is_whole = not message.get("more_body")
            await send(message)

        try:
            await app(scope, watched_receive, watched_send)
        finally:
            status = record.late_status or (status if is_whole else HUNG_UP)
            on_status(status)
            _write_line(id, scope, status, record, body)

    return answer


def _write_line(id: str, scope: Scope, status: int, record: RequestRecord, body: bytearray) -> None:
    head = {"id": id, "method": scope["method"], "path": scope["path"][:300], "status": status}
    fields = head | vars(record) | {"seconds": time.monotonic() - record.started}
    del fields["started"], fields["late_status"]
    if body and logger.isEnabledFor(logging.DEBUG):
        fields["body"] = body.decode(errors="replace")
    shown = {
        name: round(value, 3) if isinstance(value, float) else value
        for name, value in fields.items()
        if value is not None
    }
    level = logging.DEBUG if scope["path"] in _POLLED_PATHS and status == 200 else logging.INFO
    logger.log(logging.ERROR if status >= 500 else level, "request", extra={"fields": shown})
