"""Reads a request's body, and refuses one that would take too long or too much memory to parse."""

import asyncio
import string

import numpy as np
from starlette.types import Receive

from warmline.server.failures import Failure
from warmline.server.wire import off_loop

MAX_BODY_BYTES = 64 * 2**20
MAX_TEXT_BYTES = 8 * 2**20  # of what is not a long stretch of base64, as an image is
MAX_NESTING = 64
# Bodies are parsed on the event loop, and these counts bound that time better than the size does.
MAX_CONTAINERS, MAX_VALUES = 2**15, 2**21
BODY_SECONDS = 60

_BASE64 = f"{string.ascii_letters}{string.digits}+/-_=%".encode()
# Bodies are judged in slices. None fits inside an integer, which takes quadratic time to parse.
_SLICE_BYTES = 8192


async def read_body(receive: Receive, declared_bytes: int) -> bytes | None:
    """None if the client left. Only a body that declares so may be larger than text may."""
    body, most = bytearray(), min(max(declared_bytes, MAX_TEXT_BYTES), MAX_BODY_BYTES)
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
    unless = "" if declared_bytes > most else ", and its Content-Length does not say so"
    raise Failure(413, f"the body is larger than {most:,} bytes{unless}")


def _checked(received: bytearray) -> bytes:
    body = bytes(received)
    text = _without_base64(body) if len(body) > MAX_TEXT_BYTES else body
    if len(text) > MAX_TEXT_BYTES:
        raise Failure(413, f"the body is larger than {MAX_TEXT_BYTES:,} bytes, besides base64")
    _check_structure(text)
    return body


def _without_base64(body: bytes) -> bytes:
    """A letter stands for each slice of base64, which leaves the structure as it is."""
    slices = (body[at : at + _SLICE_BYTES] for at in range(0, len(body), _SLICE_BYTES))
    return b"".join(b"A" if _is_base64(each) else each for each in slices)


def _is_base64(piece: bytes) -> bool:
    """Some encoders escape a few of its characters. A last backslash may escape a quote."""
    others = piece.translate(None, _BASE64)
    return others.count(b"\\") == len(others) < len(piece) // 16 and not piece.endswith(b"\\")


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
