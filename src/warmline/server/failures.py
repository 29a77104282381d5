"""Errors, in the shape that each API's clients expect."""

import logging
from collections.abc import Sequence
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from warmline.errors import (
    ConflictError,
    ContextLengthError,
    EngineError,
    InputError,
    NotFoundError,
    StorageError,
)

logger = logging.getLogger("warmline")

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class Failure(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.code, self.param = status, message, code, param

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        match error:
            case Failure():
                return error
            case ContextLengthError():
                return cls(400, str(error), "context_length_exceeded")
            case NotFoundError():
                return cls(404, str(error), "not_found")
            case ConflictError():
                return cls(409, str(error), "conflict")
            case InputError():
                return cls(400, str(error))
            case RequestValidationError():
                return _invalid(error.errors())
            case HTTPException():
                return cls(error.status_code, error.detail)
            case StorageError():
                return cls(507, str(error), "storage_error")
            case EngineError():
                return cls(500, str(error))
        logger.error("a request failed", exc_info=error)
        return cls(500, "the server failed; its log has the cause")

    def body(self, path: str) -> dict[str, Any]:
        kind = _TYPES.get(
            self.status, "invalid_request_error" if self.status < 500 else "api_error"
        )
        error = {"type": kind, "message": self.message}
        if path.startswith("/api/"):
            return {"error": self.message}
        if path.startswith("/v1/messages"):
            return {"type": "error", "error": error}
        return {"error": error | {"param": self.param, "code": self.code}}


def _invalid(problems: Sequence[Any]) -> Failure:
    # A wrong type explains the rest. Of a union's errors, the deepest is about what was meant.
    wrong_types = (p for p in problems if p["type"] == "literal_error" and p["loc"][-1] == "type")
    problem = next(wrong_types, max(problems, key=lambda problem: len(problem["loc"])))
    if problem["type"] == "json_invalid":
        where = f"character {problem['loc'][-1]}"
        return Failure(400, f"the body is not JSON: {problem['ctx']['error']}, at {where}")
    # Among the fields, Pydantic lists the members of unions.
    steps = (str(step) for step in problem["loc"][1:])
    fields = [step for step in steps if not (step == "str" or step.istitle() or "[" in step)]
    where = ".".join(fields)[:200] or "the body"
    given = f", not {problem['input']!r:.80}" if problem["type"] == "literal_error" else ""
    return Failure(400, f"{where}: {problem['msg']}{given}", param=where)


def refuse(field: str, advice: str = "") -> Failure:
    """For a field that is known, but can't be honoured."""
    return Failure(400, f"{field} is not supported{advice and '; '}{advice}", "unsupported", field)
