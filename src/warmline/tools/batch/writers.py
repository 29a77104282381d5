"""Writes rows as JSON Lines, or as a table that a spreadsheet can open safely."""

import csv
import json
import re
from collections.abc import Iterable, Sequence
from typing import TextIO

from warmline.system.text_files import BYTE_ORDER_MARK
from warmline.tools.batch.journal import Record
from warmline.tools.batch.template import as_text

_FORMULA = re.compile(r"[\t\r]|\s*[-+=@\uff0d\uff0b\uff1d\uff20]")  # with their full-width forms
_NUMBER = re.compile(r"\s*[-+]\d+([.,]\d+)?([eE][-+]?\d+)?\s*")


def write_json_line(stream: TextIO, record: Record) -> None:
    print(json.dumps(record, ensure_ascii=False), file=stream, flush=True)


class TableWriter:
    def __init__(
        self, stream: TextIO, header: Sequence[str], delimiter: str, is_for_excel: bool
    ) -> None:
        stream.write(BYTE_ORDER_MARK * is_for_excel)
        self._stream, self._writer = stream, csv.writer(stream, delimiter=delimiter)
        self.write(header, ())

    def write(self, own: Iterable[object], generated: Iterable[object]) -> None:
        """The user's own cells go out as they came in."""
        self._writer.writerow([*map(as_text, own), *(inert(as_text(cell)) for cell in generated)])
        self._stream.flush()


def inert(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
