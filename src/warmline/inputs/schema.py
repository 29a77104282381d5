"""A JSON Schema: what a grammar can hold of it, and whether a value fits all of it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

from warmline.errors import InputError
from warmline.system.sandbox import OverLimit, Sandbox, SandboxError

READ_SECONDS, CHECK_SECONDS = 0.7, 0.5

# Two processes, so that a finished reply never waits behind a new request's large schema.
_READER, _CHECKER = (Sandbox(Path(__file__).with_name("schema_child.py")) for _ in range(2))


@dataclass(frozen=True)
class Schema:
    source: str  # as JSON
    is_loose: bool = False  # it is only a hint, so its faults are passed over

    @classmethod
    def of(cls, schema: object, is_loose: bool = False) -> Self:
        if not isinstance(schema, dict):
            raise InputError(f"a JSON schema must be an object, not {schema!r:.80}")
        return cls(json.dumps(schema), is_loose)

    @staticmethod
    def prepare_checks() -> None:
        """Starts the process that checks values, while the model writes them."""
        _CHECKER.start()

    def problem_with(self, text: str) -> str:
        """Empty only if the JSON text is known to be valid."""
        try:
            return _CHECKER.call("problem_with", CHECK_SECONDS, self.source, text)
        except SandboxError as error:
            return f"it can't be checked: {error}"
        except OverLimit as excess:
            return f"checking it {excess}"

    def best_reading(self, readings: dict[str, list[Any]]) -> dict[str, Any] | None:
        """The object that fits best, given each key's possible values, likeliest first.

        None if that takes too long to find.
        """
        chosen = {}
        if any(len(options) > 1 for options in readings.values()):
            try:
                answer = _CHECKER.call("best_readings", CHECK_SECONDS, self.source, readings)
                chosen = json.loads(answer)
            except SandboxError:
                pass  # a schema that can't be read says nothing of types
            except OverLimit:
                return None
        return {key: options[chosen.get(key, 0)] for key, options in readings.items()}


class Relaxed(NamedTuple):
    """A schema without what no grammar can hold, with all its references into its own `$defs`."""

    schema: dict[str, Any]
    is_exact: bool  # nothing was left out


def for_grammars(schemas: Sequence[Schema]) -> list[Relaxed]:
    """A loose schema that still can't be compiled allows anything."""
    return [Relaxed(*each) for each in json.loads(_for_grammars(tuple(schemas)))]


@lru_cache(maxsize=64)
def _for_grammars(schemas: tuple[Schema, ...]) -> str:
    sources, are_loose = [s.source for s in schemas], [s.is_loose for s in schemas]
    try:
        return _READER.call("for_grammars", READ_SECONDS, sources, are_loose) if schemas else "[]"
    except SandboxError as error:
        raise InputError(f"the schema can't be made a grammar: {error!s:.600}") from None
    except OverLimit:
        raise InputError(
            "the schema takes too much time or memory to read; "
            "make it smaller, or less deeply nested"
        ) from None
