"""Reads a request's body, and refuses one that would take too long or too much memory to parse."""

import asyncio
import string

import numpy as np
from starlette.types import Receive

from warmline.server.failures import Failure
from warmline.server.wire import off_loop

MAX_BODY_BYTES = 64 * 2**20
MAX_TEXT_BYTES = 8 * 2**20  # which is all but the base64 of images
MAX_NESTING = 64
# Bodies are parsed on the event loop, and these counts bound that time better than the size does.
MAX_CONTAINERS, MAX_VALUES = 2**15, 2**21
BODY_SECONDS = 60

# With the backslash of escapes, such as \/ and \n, that some encoders put in it.
_BASE64 = f"{string.ascii_letters}{string.digits}+/-_=%\\".encode()
_RUN_BYTES = 8192  # longer than any integer that Python will parse, which takes quadratic time


async def read_body(receive: Receive, declared_bytes: int) -> bytes | None:
    """None if the client left. Only a body that declares its size may be larger than text may."""
    body, most = bytearray(), MAX_BODY_BYTES if declared_bytes else MAX_TEXT_BYTES
    try:
        async with asyncio.timeout(BODY_SECONDS):
            while max(declared_bytes, len(body)) <= most:
                message = await receive()
                if message["type"] == "http.disconnect":
                    return None
                body += message.get("body", b"")
                if not message.get("more_body") and len(body) <= most:
                    return await off_loop(len(body) > MAX_TEXT_BYTES, _checked, body)
    except TimeoutError:
        raise Failure(408, f"the body did not arrive within {BODY_SECONDS} seconds") from None
    unless = "" if declared_bytes else ", and has no Content-Length"
    raise Failure(413, f"the body is larger than {most:,} bytes{unless}")


def _checked(received: bytearray) -> bytes:
    body = bytes(received)
    text = _without_base64(body) if len(body) > MAX_TEXT_BYTES else body
    if len(text) > MAX_TEXT_BYTES:
        raise Failure(413, f"the body is larger than {MAX_TEXT_BYTES:,} bytes, besides its images")
    _check_structure(text)
    return body


def _without_base64(body: bytes) -> bytes:
    """Each run shrinks to a letter, but for one whose last backslash may escape what follows."""
    runs = (body[at : at + _RUN_BYTES] for at in range(0, len(body), _RUN_BYTES))
    return b"".join(
        run if run.endswith(b"\\") or run.translate(None, _BASE64) else b"A" for run in runs
    )


def _check_structure(body: bytes) -> None:
    if b"\0" in body:  # UTF-16 or 32, which `json` would read, and this would miscount
        raise Failure(400, "the body has NUL bytes; send it as UTF-8")
    if body.count(b"[") + body.count(b"{") <= MAX_NESTING and len(body) < MAX_VALUES:
        return
    unescaped = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside_strings = unescaped[~np.logical_xor.accumulate(unescaped == ord('"'))]
    steps = np.zeros(256, np.int8)
    steps[list(b"[{")], steps[list(b"]}")] = 1, -1
    changes = steps[outside_strings]
    if changes.cumsum(dtype=np.int32).max(initial=0) > MAX_NESTING:
        raise Failure(400, f"the body is nested more than {MAX_NESTING} deep")
    if np.count_nonzero(changes > 0) > MAX_CONTAINERS:
        raise Failure(400, f"the body has more than {MAX_CONTAINERS:,} objects and arrays")
    if np.count_nonzero(outside_strings == ord(",")) >= MAX_VALUES:
        raise Failure(400, f"the body has more than {MAX_VALUES:,} values")
