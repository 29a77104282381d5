"""`warmline generate` on many rows: checks them all, runs them, and writes each with its answer."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from warmline.engine.request import RequestOptions
from warmline.errors import InputError
from warmline.runtime.loaded_model import LoadedModel
from warmline.runtime.options import Options
from warmline.tools.batch.answers import AnswerColumns, answer_row
from warmline.tools.batch.jobs import JobMaker, further_fields
from warmline.tools.batch.journal import Journal, Record
from warmline.tools.batch.rows import Row, RowFile
from warmline.tools.batch.runner import is_finished, open_journal, open_output, run
from warmline.tools.batch.writers import TableWriter, write_json_line

OUTPUT_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")


@dataclass(frozen=True)
class Batch:
    model: str
    options: Options
    maker: JobMaker
    is_chat: bool | None  # None: if the model has a chat template
    schema: Mapping[str, Any] | None
    file: RowFile | None
    output: Path | None
    as_json: bool  # a table too is printed as JSON Lines

    def run(self, rows: Iterable[Row], resume: bool) -> None:
        output = self.output
        if output and output.suffix.lower() not in OUTPUT_SUFFIXES:
            raise InputError(f"name the output .csv, .tsv or .jsonl, not {output.name}")
        with open_journal(self.file.path if self.file else None, output, resume) as journal:
            names = self._check(rows, journal)
            if resume and is_finished(journal, output):
                return
            with closing(LoadedModel(self.model, self.options)) as loaded:
                # So that a bad schema or adapter fails once, and not on every row.
                loaded.request([0], self.maker.params, RequestOptions())
                loaded.adapters.get(self.maker.adapter)
                is_chat = bool(loaded.template.sources) if self.is_chat is None else self.is_chat
                with open_output(output) as stream:
                    run(
                        journal,
                        partial(answer_row, loaded, self.maker, is_chat),
                        self._writer(stream, names),
                        self.options.max_num_seqs,
                        is_reported=output is not None,
                    )

    def _check(self, rows: Iterable[Row], journal: Journal) -> list[str]:
        """Fills the journal, and returns the names of the rows' fields."""
        names: dict[str, None] = {}
        first_problem, has_good_row = "there are no rows below the header", False
        for row in rows:
            names |= dict.fromkeys(row.fields)
            try:
                job = self.maker.job_for(row)
            except InputError as error:
                first_problem = first_problem if journal.row_count else f"{row.where}: {error}"
                journal.add(row, "", "")
                continue
            has_good_row = True
            asked = repr((self.model, self.is_chat, job))
            journal.add(row, asked, f"{job.adapter} {job.messages or job.prompt}")
        if not has_good_row:
            raise InputError(first_problem)
        return list(names)

    def _writer(self, stream: TextIO, names: list[str]) -> Callable[[Row, Record], None]:
        columns, header = AnswerColumns(names, self.schema), self.file and self.file.header
        suffix = self.output.suffix.lower() if self.output else ""
        if suffix in (".csv", ".tsv") or (header and not suffix and not self.as_json):
            # Spreadsheets in much of Europe expect the semicolons that they wrote.
            delimiter = header.delimiter if header else ","
            delimiter = {".tsv": "\t", ".csv": ";" if delimiter == ";" else ","}.get(
                suffix, delimiter
            )
            titles = [*(header.cells if header else names), *columns.names]
            is_for_excel = bool(self.output and self.file and self.file.is_for_excel)
            table = TableWriter(stream, titles, delimiter, is_for_excel)
            return lambda row, record: table.write(
                map(row.fields.get, names), columns.cells(record).values()
            )

        def write(row: Row, record: Record) -> None:
            line, cells = row.fields, columns.cells(record)
            if not self.maker.template:
                line = {name: line[name] for name in further_fields(line)} | columns.details(record)
            if self.maker.template or self.output or self.schema:
                line = line | cells
            write_json_line(stream, line)

        return write
