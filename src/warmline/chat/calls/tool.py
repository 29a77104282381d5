"""A tool that may be called, and a call of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from warmline.inputs.schema import Schema

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Tool:
    function: Mapping[str, Any]  # in OpenAI's shape

    @property
    def is_strict(self) -> bool:
        return bool(self.function.get("strict"))

    @property
    def keys(self) -> set[str]:
        """Of the arguments that its schema lists at the top."""
        parameters = self.function.get("parameters")
        listed = parameters.get("properties") if isinstance(parameters, dict) else None
        return {*listed} if isinstance(listed, dict) else set()

    @cached_property
    def schema(self) -> Schema:
        parameters = self.function.get("parameters") or _NO_PARAMETERS
        if not (self.is_strict or isinstance(parameters, dict)):
            parameters = {}
        return Schema.of(parameters, is_loose=not self.is_strict)


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object; unterminated if the call is cut, so that no client runs it
    is_cut: bool = False  # by the cap on tokens
