"""Reads JSON that a model wrote, which must be fit to send, to store and to show it again."""

import json
from typing import Any

MAX_DEPTH = 64


def read_model_json(text: str) -> Any:
    """Raises `ValueError` also for what only Python reads: NaN, and halves of surrogate pairs."""
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except RecursionError as error:
        raise ValueError("it is nested too deep") from error
    level = [value]
    for _ in range(MAX_DEPTH):
        if not (level := [child for parent in level for child in _children(parent)]):
            return value
    raise ValueError("it is nested too deep")


def _children(value: object) -> list[Any]:
    return (
        [*value.values()] if isinstance(value, dict) else value if isinstance(value, list) else []
    )
