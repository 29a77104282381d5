"""Names the conversation that a request belongs to, so that it can go where its blocks are."""

import json
import re
from contextlib import suppress
from hashlib import sha256
from typing import Any

from warmline.errors import InputError, StorageError
from warmline.inputs.chat_template import read_content
from warmline.storage.transcripts import Transcripts

OPENING = 512  # characters or tokens, of a plain prompt that later ones add to

_STORED = re.compile(
    r"/v1/(session|response(?=s/resp_))s/(.+?)(/fork|/rewind|/cancel|/input_items)?", re.DOTALL
)


def conversation_of(path: str, body: bytes, transcripts: Transcripts) -> str:
    """Empty if it has none. A bad request is left for a replica to refuse."""
    with suppress(InputError, StorageError, ValueError, TypeError, AttributeError, LookupError):
        if opening := _opening(path, json.loads(body or "{}"), transcripts):
            return sha256(ascii(opening).encode()).hexdigest()[:16]
    return ""


def _opening(path: str, fields: Any, transcripts: Transcripts) -> object:
    stored = _STORED.fullmatch(path)
    ids = {"session": fields.get("session_id"), "response": fields.get("previous_response_id")}
    ids |= {stored[1]: stored[2]} if stored else {}
    if ids["session"]:
        return transcripts.get(ids["session"]).created  # which its forks have too
    messages = fields.get("messages") or fields.get("input")
    if ids["response"]:
        messages = transcripts.get(ids["response"], "response").messages
    if isinstance(messages, list):
        asked = (m["content"] for m in messages if m.get("role") == "user")
        return next(map(read_content, asked), None)
    return messages or (fields.get("input_prefix") or fields["prompt"])[:OPENING]
