"""Reads a file of plain lines, JSON or a table, a row at a time."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from warmline.errors import InputError
from warmline.system.text_files import BYTE_ORDER_MARK, read_lines
from warmline.tools.batch import tables

SOURCES = ("prompt", "prompt_token_ids", "messages")

_JSON_SUFFIXES, _TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers", ".parquet")
_JSON_RECORD = re.compile(rf'\s*\[?\{{.*"({"|".join(SOURCES + tables.PROMPT_COLUMNS)})"\s*:')
_ENCODING_ADVICE = (
    ", or name its encoding: Excel on Windows writes --encoding cp1252 for CSV in western "
    "Europe and America, and utf-16 for Unicode Text"
)
_HEAD_LINES = 500  # from which the kind of file is told


class Row(NamedTuple):
    where: str  # for messages
    fields: dict[str, Any]
    problem: str | None = None  # why it can't be run


class RowFile:
    """Can be iterated once. A plain line becomes a row with one field.

    `columns` are those that the caller needs. For a table with none named, they become the one that
    plainly holds its prompts.
    """

    def __init__(
        self,
        file: Path,
        columns: Sequence[str] = (),
        encoding: str = "UTF-8",
        is_json: bool = False,
    ) -> None:
        self.name, self.columns = "standard input" if str(file) == "-" else str(file), columns
        self.path = file
        self.header: tables.Header | None = None
        suffix = file.suffix.lower()
        if suffix in _SPREADSHEET_SUFFIXES:
            raise InputError(f"{file} is not a text file; save it as CSV UTF-8")
        lines = read_lines(file, encoding, _ENCODING_ADVICE)
        head = list(islice(lines, _HEAD_LINES))
        # Excel reads a CSV as UTF-8 only after a byte-order mark.
        self.is_for_excel = "".join(head[:1]).startswith(BYTE_ORDER_MARK) or encoding != "UTF-8"
        head = list(_unmarked(head))
        self._lines = chain(head, _unmarked(lines))
        self._first = next((line.strip() for line in head if line.strip()), "")
        if not self._first:
            raise InputError(f"{self.name} has no prompts")

        starts_as_json = bool(re.match(r'\[\s*($|[{"])|\{\s*"', self._first))
        has_records = any(map(_JSON_RECORD.match, head)) or (starts_as_json and bool(columns))
        is_bare_array = self._first == "[" and starts_as_json
        self._is_json = is_json or suffix in _JSON_SUFFIXES
        self._is_json |= not suffix and (has_records or is_bare_array)
        if suffix in _TABLE_SUFFIXES or (columns and not self._is_json):
            self._find_header(head, must=suffix in _TABLE_SUFFIXES)
        elif not (self._is_json and starts_as_json):
            self._refuse_titles(head)

    def __iter__(self) -> Iterator[Row]:
        if self.header:
            return self._table_rows(self.header)
        if self._is_json:
            return self._array_rows() if self._first.startswith("[") else self._json_rows()
        return self._plain_rows()

    def _find_header(self, head: list[str], must: bool) -> None:
        if not self.columns and (column := tables.find_prompt_column(head)):
            self.columns = [column]
        self.header = tables.find_header(head, self.columns) if self.columns else None
        if not self.header:
            names_a_line = set(map(tables.normalized, self.columns)) in ({"prompt"}, {"text"})
            if must or not names_a_line or tables.looks_like_table(head):
                raise InputError(self._no_such_columns(head))
            return
        titles = [tables.normalized(cell) for cell in self.header.cells]
        for column in self.columns:
            if titles.count(tables.normalized(column)) > 1:
                raise InputError(f"{self.name} has two columns named {column!r}; rename one")
        if self.header.line > 1:
            print(f"{self.name}: the header is on line {self.header.line}", file=sys.stderr)

    def _no_such_columns(self, head: list[str]) -> str:
        header = tables.find_header(head)
        names = header.names if header else []
        known = set(map(tables.normalized, names))
        missing = [name for name in self.columns if tables.normalized(name) not in known]
        listed = f"its columns seem to be {', '.join(map(repr, names)):.500}"
        if missing:
            return f"{self.name} has no column {missing[0]!r}; {listed}"
        return f"{self.name} is a table: say what to ask with --column or --template; {listed}"

    def _refuse_titles(self, head: list[str]) -> None:
        """A header would run as a prompt, and so would each line of a cell."""
        cells = [cell.strip(' ":').lower() for cell in re.split("[,;\t]", self._first)]
        is_title = set(cells) & set(tables.PROMPT_COLUMNS) and " " not in "".join(cells)
        is_quoted = self._is_json and '"' in self._first
        if is_title and not is_quoted and sum(bool(line.strip()) for line in head) > 1:
            raise InputError(
                f"{self.name}: {self._first!r} looks like a title; name its column with --column, "
                "remove it, or quote it in .jsonl"
            )
        if not self._is_json and tables.looks_like_table(head):
            raise InputError(f"{self._no_such_columns(head)}. If they are prompts, use .jsonl")

    def _table_rows(self, header: tables.Header) -> Iterator[Row]:
        names = header.names
        for line, cells in tables.read_cells(self._lines, header, self.name):
            problem = None
            if surplus := [cell for cell in cells[len(names) :] if cell.strip()]:
                problem = (
                    f"the row has more cells than the header, ending in {surplus!r}; "
                    f"a cell that holds {header.delimiter!r} needs quotation marks"
                )
            fields = dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))
            yield Row(f"{self.name}, line {line}", fields, problem)

    def _plain_rows(self) -> Iterator[Row]:
        for where, line in self._numbered_lines():
            if _JSON_RECORD.match(line):
                raise InputError(
                    f"{where} looks like JSON Lines; name the file .jsonl, and quote any text"
                )
            yield self._row(where, line)

    def _json_rows(self) -> Iterator[Row]:
        for where, line in self._numbered_lines():
            try:
                yield self._row(where, _parse(line))
            except (ValueError, RecursionError) as error:
                yield Row(where, {}, f"{line!r:.200} is not one JSON value: {error}")

    def _array_rows(self) -> Iterator[Row]:
        try:
            records = _parse("".join(self._lines))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.name} is not one JSON array: {error}") from error
        for number, record in enumerate(records, 1):
            yield self._row(f"{self.name}, item {number}", record)

    def _row(self, where: str, record: object) -> Row:
        if isinstance(record, str):
            return Row(where, {self.columns[0] if self.columns else "prompt": record})
        if isinstance(record, dict):
            return Row(where, record)
        return Row(where, {}, f"expected a string or an object, not {record!r:.80}")

    def _numbered_lines(self) -> Iterator[tuple[str, str]]:
        for number, line in enumerate(self._lines, 1):
            if line.strip():
                yield f"{self.name}, line {number}", line.removesuffix("\n")


def _unmarked(lines: Iterable[str]) -> Iterator[str]:
    """On any line, since files that were joined keep their byte-order marks."""
    return (line.removeprefix(BYTE_ORDER_MARK) for line in lines)


def _parse(text: str) -> Any:
    """pandas writes a missing value as NaN."""
    return json.loads(text, parse_constant=lambda name: None if name == "NaN" else float(name))
