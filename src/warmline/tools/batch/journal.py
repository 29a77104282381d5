"""A batch's rows and finished answers, in SQLite, so that memory stays flat and a kill loses none.

Only the answers outlive the process. Each is stored under a digest of what was asked, and how many
rows above it asked the same. So after an edit to the input or the flags, no old answer is taken for
a new question, and a row that has only moved keeps its answer.
"""

import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

from warmline.errors import StorageError
from warmline.tools.batch.rows import Row

Record = dict[str, Any]

# Prompts that agree on this many bytes, past those that all share, run next to each other.
GROUP_PREFIX_BYTES = 200
MAX_COMMON_BYTES = 2**16

_SCHEMA = (
    "PRAGMA locking_mode = EXCLUSIVE",  # keeps out a second run
    "PRAGMA journal_mode = WAL",
    "PRAGMA synchronous = NORMAL",
    "CREATE TABLE IF NOT EXISTS answers "
    "(digest, repeat, record, PRIMARY KEY (digest, repeat)) WITHOUT ROWID",
    "CREATE TEMP TABLE rows "
    "(number INTEGER PRIMARY KEY, row, digest, repeat, prompt, failure, UNIQUE (digest, repeat))",
)


class Journal:
    """With no file, it lasts only as long as the object."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self.has_begun = bool(file and file.exists())  # this run or an earlier one
        self._connection: sqlite3.Connection | None = None
        self.row_count = self._written = 0
        self._common_prefix: bytes | None = None
        for statement in _SCHEMA:
            self._execute(statement)

    def add(self, row: Row, asked: str, prompt: str) -> None:
        """`asked` is all that decides the answer. `prompt` is its text, to group rows by."""
        self.row_count += 1
        digest = xxhash.xxh3_128_digest(asked.encode(errors="surrogatepass"))
        text = prompt.encode(errors="surrogatepass")
        if text:
            known = text[:MAX_COMMON_BYTES] if self._common_prefix is None else self._common_prefix
            while not text.startswith(known):
                known = known[:-1]
            self._common_prefix = known
        (last,) = self._execute("SELECT max(repeat) FROM rows WHERE digest = ?", (digest,))
        values = (self.row_count, json.dumps(row), digest, (last or 0) + 1, text)
        self._execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?, NULL)", values)

    def queue_unanswered(self) -> int:
        """In the file's order, but a row joins the first with its prefix, while that is cached."""
        self.has_begun = True
        self._execute(
            "CREATE TEMP TABLE queue AS SELECT number FROM ("
            "  SELECT number, min(number) OVER (PARTITION BY substr(prompt, ?, ?)) AS first"
            "  FROM rows LEFT JOIN answers USING (digest, repeat) WHERE record IS NULL"
            ") ORDER BY first, number",
            (len(self._common_prefix or b"") + 1, GROUP_PREFIX_BYTES),
        )
        return int(self._execute("SELECT count(*) FROM queue")[0])

    def queued(self, place: int) -> tuple[int, Row]:
        """The number and the row at a place in the queue, from 0."""
        statement = "SELECT number, row FROM queue JOIN rows USING (number) WHERE queue.rowid = ?"
        number, row = self._execute(statement, (place + 1,))
        return number, Row(*json.loads(row))

    def record(self, number: int, record: Record, has_failed: bool) -> None:
        """A failure is not kept, so the next run tries its row again."""
        statement = "INSERT INTO answers SELECT digest, repeat, ? FROM rows WHERE number = ?"
        if has_failed:
            statement = "UPDATE rows SET failure = ? WHERE number = ?"
        self._execute(statement, (json.dumps(record), number))

    def due(self) -> Iterator[tuple[Row, Record]]:
        """The rows not yet given, in the file's order, up to the first that has no answer."""
        while self._written < self.row_count:
            row, record = self._execute(
                "SELECT row, coalesce(failure, record) "
                "FROM rows LEFT JOIN answers USING (digest, repeat) WHERE number = ?",
                (self._written + 1,),
            )
            if record is None:
                return
            self._written += 1
            yield Row(*json.loads(row)), json.loads(record)

    def has_answers(self) -> bool:
        return self._execute("SELECT 1 FROM answers") is not None

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _execute(self, statement: str, values: tuple[object, ...] = ()) -> Any:
        """Returns the first row."""
        try:
            if not self._connection:
                self._connection = sqlite3.connect(self._file or "", 0, isolation_level=None)
            return self._connection.execute(statement, values).fetchone()
        except sqlite3.Error as error:
            is_locked = error.sqlite_errorname == "SQLITE_BUSY"
            cause = "another run is writing the same output" if is_locked else error
            raise StorageError(f"{self._file or 'a temporary file'}: {cause}") from error
