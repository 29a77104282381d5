"""Finds the delimiter and the header of a table as a spreadsheet saved it, and reads its cells."""

import csv
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from warmline.errors import InputError

DELIMITERS = ",;\t|"
MAX_ROWS_ABOVE_HEADER = 20
MAX_CELL_CHARACTERS = 2**24
# A table's only column with one of these names holds its prompts, unless another is named.
PROMPT_COLUMNS = ("prompt", "prompts", "question", "questions", "instruction", "input", "text")

_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*')  # which tells Excel the delimiter


@dataclass(frozen=True)
class Header:
    cells: list[str]
    delimiter: str
    line: int  # on which it starts, from 1
    is_spaced: bool = False  # as people type: a space after each delimiter

    @property
    def names(self) -> list[str]:
        """A different one for each column, though cells may be empty or repeated."""
        names: list[str] = []
        for number, cell in enumerate(self.cells, 1):
            names.append(unused_name(cell.strip() or f"column {number}", names))
        return names


def unused_name(name: str, taken: Collection[str]) -> str:
    used = {normalized(each) for each in taken}
    numbered = (f"{name}_{number}" for number in range(2, len(used) + 2))
    return next(each for each in (name, *numbered) if normalized(each) not in used)


def normalized(name: str) -> str:
    """Column names match whatever their letter case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def find_header(head: Sequence[str], wanted: Collection[str] = ()) -> Header | None:
    """The first row near the top that names the wanted columns, under any delimiter.

    With none wanted, it is the fullest row, since a title above it fills one cell or two.
    """
    names = {normalized(name) for name in wanted}
    matches = [row for row in _top_rows(head) if names <= set(map(normalized, row.cells))]
    if not wanted:
        return min(matches, key=lambda row: (-_filled(row), row.line), default=None)

    def rank(row: Header) -> tuple[int, int, int]:
        """Between delimiters that give the same header, the rows below it decide."""
        return row.line, -_filled(row), sum(n > len(row.cells) for n in _widths_below(head, row))

    first = min(matches, key=rank, default=None)
    if first and _filled(first) == 1:  # it may be a title that is also a column's name
        fuller = (row for row in matches if _filled(row) > 1)
        return next((r for r in fuller if set(_widths_below(head, r)) == {len(r.cells)}), first)
    return first


def find_prompt_column(head: Sequence[str]) -> str | None:
    """The column that must hold the prompts, if there is no doubt."""
    found = {name: find_header(head, [name]) for name in PROMPT_COLUMNS}
    headers = {name: header for name, header in found.items() if header}
    fullest = max(map(_filled, headers.values()), default=0)
    names = [name for name, header in headers.items() if _filled(header) == fullest]
    return names[0] if len(names) == 1 else None


def looks_like_table(head: Sequence[str]) -> bool:
    """Whether lines that would run as prompts are more likely a header and its rows."""
    header = find_header(head)
    if not header or _filled(header) < 2 or header.is_spaced:
        return False
    are_titles = all(re.fullmatch(r"([^\W\d][^.?!:]{0,39})?", cell) for cell in header.cells)
    widths = _widths_below(head, header)
    return are_titles and 2 * widths.count(len(header.cells)) > len(widths)


def read_cells(lines: Iterable[str], header: Header, file: str) -> Iterator[tuple[int, list[str]]]:
    """Each row below the header, with the line on which it starts. Empty rows are left out."""
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    reader = csv.reader(
        islice(lines, header.line - 1, None),
        delimiter=header.delimiter,
        skipinitialspace=header.is_spaced,
        strict=True,
    )
    line = header.line
    try:
        for cells in reader:
            is_header = line == header.line or cells == header.cells  # again, in joined files
            if not is_header and any(cell.strip() for cell in cells):
                yield line, cells
            line = header.line + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{file}, line {line}: the row can't be read ({error}). A cell that starts with a "
            "quotation mark must end with one, and have those inside it doubled"
        ) from error


def _top_rows(head: Sequence[str]) -> Iterator[Header]:
    declared = _SEPARATOR_LINE.fullmatch(head[0]) if head else None
    for delimiter in declared[1] if declared else DELIMITERS:
        rows = [row for row in _sample(head, delimiter) if not (declared and row[0] == 1)]
        for line, cells in rows[: MAX_ROWS_ABOVE_HEADER + 1]:
            is_spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
            if is_spaced:
                cells = next(
                    csv.reader(head[line - 1 :], delimiter=delimiter, skipinitialspace=True)
                )
            yield Header(cells, delimiter, line, is_spaced)


def _sample(head: Sequence[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    reader, line = csv.reader(head, delimiter=delimiter), 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:  # `read_cells` reports it, if this delimiter is chosen
        return


def _filled(header: Header) -> int:
    return sum(bool(cell.strip()) for cell in header.cells)


def _widths_below(head: Sequence[str], header: Header) -> list[int]:
    """Of the first few rows, as the head's last may be cut."""
    rows = (cells for line, cells in _sample(head, header.delimiter) if line > header.line)
    return [len(cells) for cells in islice(rows, 20)]
