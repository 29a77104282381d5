"""OpenAI's batch files: each line is a request, which goes through the server's own route."""

import asyncio
import json
import sys
import uuid
from collections.abc import Collection, MutableMapping
from typing import Any

from starlette.types import ASGIApp

from warmline.errors import EngineError, InputError
from warmline.tools.batch.journal import Journal, Record
from warmline.tools.batch.rows import Row, RowFile
from warmline.tools.batch.runner import Answer

ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/embeddings",
    "/v1/rerank",
    "/score",
    "/classify",
)


def add_requests(file: RowFile, model: str, journal: Journal) -> None:
    first_problem, has_good_row = f"{file.name} has no requests", False
    for row in file:
        body, problem = row.fields.get("body"), _problem(row)
        has_good_row |= problem is None
        first_problem = first_problem if journal.row_count else f"{row.where}: {problem}"
        fields = body if isinstance(body, dict) else {}
        texts = (fields.get(name) for name in ("model", "messages", "prompt", "input"))
        journal.add(row, repr((model, row.fields)), " ".join(map(str, texts)))
    if not has_good_row:
        raise InputError(first_problem)


class Requester:
    """Such files name OpenAI's models, so with no adapters, `model` answers for any name."""

    def __init__(self, app: ASGIApp, model: str, adapters: Collection[str]) -> None:
        self._app, self._model, self._adapters = app, model, adapters
        self._has_renamed = False

    async def answer(self, row: Row) -> Answer:
        record: Record = {
            "id": f"batch_req_{uuid.uuid4().hex}",
            "custom_id": row.fields.get("custom_id"),
            "response": None,
            "error": None,
        }
        if problem := _problem(row):
            failure = InputError(f"{row.where}: {problem}")
            error = {"code": "invalid_request", "message": str(failure)}
            return Answer(record | {"error": error}, failure)

        status, body = await self._post(row.fields["url"], self._for_our_model(row.fields["body"]))
        record["response"] = {"status_code": status, "request_id": uuid.uuid4().hex, "body": body}
        if status != 200:
            kind = InputError if status < 500 else EngineError
            return Answer(record, kind(f"{row.where}: {body['error']['message']}"))
        usage = body.get("usage") or {}
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
        return Answer(
            record,
            prompt_tokens=usage.get("prompt_tokens") or usage.get("input_tokens") or 0,
            cached_tokens=details.get("cached_tokens") or 0,
            generated_tokens=usage.get("completion_tokens") or usage.get("output_tokens") or 0,
            is_cut_off=any(each["finish_reason"] == "length" for each in body.get("choices", ())),
        )

    def _for_our_model(self, body: Record) -> Record:
        if self._adapters or body.get("model") in (None, self._model):
            return body
        if not self._has_renamed:
            print(f"{self._model} answers in place of {body['model']!r:.80}.", file=sys.stderr)
        self._has_renamed = True
        return body | {"model": self._model}

    async def _post(self, path: str, body: Record) -> tuple[int, Any]:
        received: asyncio.Queue[Record] = asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
        sent: list[MutableMapping[str, Any]] = []

        async def send(message: MutableMapping[str, Any]) -> None:
            sent.append(message)

        headers = [(b"content-type", b"application/json")]
        scope = {"type": "http", "method": "POST", "path": path, "query_string": b""}
        await self._app(scope | {"headers": headers}, received.get, send)
        return sent[0]["status"], json.loads(b"".join(part.get("body", b"") for part in sent[1:]))


def _problem(row: Row) -> str | None:
    fields = row.fields
    if row.problem:
        return row.problem
    if not isinstance(fields.get("custom_id"), str) or not isinstance(fields.get("body"), dict):
        return "a request needs a custom_id, which is a string, and a body, which is an object"
    if fields.get("method", "POST") != "POST" or fields.get("url") not in ROUTES:
        return f"a request must be a POST to one of {', '.join(ROUTES)}"
    if fields["body"].get("stream") or fields["body"].get("background"):
        return "a request in a batch can't be streamed, or run in the background"
    return None
