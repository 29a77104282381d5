"""A prompt with places for a row's cells: `Classify this: {Body}`."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from warmline.errors import InputError
from warmline.tools.batch.tables import normalized

# {name} or {{ name }}. Other braces stay as they are, so an example in JSON needs no escapes.
_NAME = r"""\s*([^{}"\s][^{}"\n]*?)\s*"""
_PLACE = re.compile(rf"\{{\{{{_NAME}\}}\}}|\{{{_NAME}\}}")


@dataclass(frozen=True)
class Template:
    texts: Sequence[str]  # before, between and after the columns
    columns: Sequence[str]

    @classmethod
    def parse(cls, source: str) -> Self:
        parts = _PLACE.split(source)
        if len(parts) == 1:
            raise InputError("the template names no column; write one in braces, as in {Body}")
        return cls(parts[::3], [a or b for a, b in zip(parts[1::3], parts[2::3], strict=True)])

    @classmethod
    def of_column(cls, name: str) -> Self:
        return cls(("", ""), (name,))

    def render(self, fields: Mapping[str, Any]) -> str:
        by_name = {normalized(name): value for name, value in fields.items()}
        cells = []
        for column in self.columns:
            if normalized(column) not in by_name:
                raise InputError(f"there is no field {column!r}, only {list(fields)!r:.200}")
            cells.append(as_text(fields.get(column, by_name[normalized(column)])))
        if not "".join(cells).strip():
            raise InputError(f"there is nothing in {' or '.join(map(repr, self.columns))}")
        return "".join(text + cell for text, cell in zip(self.texts, [*cells, ""], strict=True))


def as_text(value: object) -> str:
    if isinstance(value, str | None):
        return value or ""
    return json.dumps(value, ensure_ascii=False)
