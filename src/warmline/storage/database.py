"""The SQLite file that holds transcripts: its schema, and the migrations from earlier formats."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from warmline.errors import InputError, StorageError

# 2 added users, a session's model, and messages whose content is a list of parts.
FORMAT_VERSION = 2
DEFAULT_USER = "default"  # owns what was stored by format 1, or without a named user
BUSY_SECONDS = 30  # to wait for another process

# `user` has a default for a process of format 1 that had the file open when it was migrated.
_CREATE = f"""
CREATE TABLE transcripts (
    kind TEXT NOT NULL,
    id TEXT NOT NULL,
    revision TEXT NOT NULL,
    created REAL NOT NULL,
    updated REAL NOT NULL,
    adapter TEXT,
    title TEXT NOT NULL,
    message_count INTEGER NOT NULL,
    messages TEXT NOT NULL,
    history TEXT NOT NULL,
    response TEXT NOT NULL,
    user TEXT NOT NULL DEFAULT '{DEFAULT_USER}',
    model TEXT,
    PRIMARY KEY (user, kind, id)
)
"""
# From each earlier version, 0 being an empty file. SQLite changes a key only by copying the table.
_MIGRATIONS = {
    0: (_CREATE,),
    1: (
        "ALTER TABLE transcripts RENAME TO format_1",
        _CREATE,
        f"INSERT INTO transcripts SELECT *, '{DEFAULT_USER}', NULL FROM format_1",
        "DROP TABLE format_1",
    ),
}
# Hides the table of that name, from its own connection alone.
_FORMAT_1_VIEW = (
    "CREATE TEMP VIEW transcripts AS "
    f"SELECT *, '{DEFAULT_USER}' AS user, NULL AS model FROM main.transcripts"
)


class Database:
    """Safe across threads and processes. With no file, nothing outlives the object."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._connection: sqlite3.Connection | None = None
        self._lock = threading.Lock()

    def execute(self, statement: str, values: tuple[object, ...] = ()) -> tuple[list[Any], int]:
        """Returns the rows read, and the number changed."""
        with self._lock:
            try:
                with self._connected(is_reading=statement.startswith("SELECT")) as connection:
                    cursor = connection.execute(statement, values)
                    return cursor.fetchall(), cursor.rowcount
            except UnicodeError as error:
                raise InputError(f"the text is not valid Unicode: {error}") from error
            except (sqlite3.Error, OSError) as error:
                raise StorageError(f"{self._file}: {error}; nothing was changed") from error

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
                self._connection = None

    @contextmanager
    def _connected(self, is_reading: bool) -> Iterator[sqlite3.Connection]:
        """A file that can't be migrated, as on a full or read-only disk, can still be read."""
        if self._connection:
            yield self._connection
            return
        with ExitStack() as unless_kept:
            connection = self._open()
            unless_kept.callback(connection.close)  # which rolls a migration back
            _configure(connection)
            try:
                self._migrate(connection)
            except sqlite3.OperationalError:
                connection.rollback()
                if not is_reading or self._version(connection) != 1:
                    raise
                connection.execute("PRAGMA temp_store = MEMORY")
                connection.execute(_FORMAT_1_VIEW)
            else:
                self._connection = connection
                unless_kept.pop_all()
            yield connection

    def _open(self) -> sqlite3.Connection:
        if self._file and not self._file.exists():
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file.touch(mode=0o600)
        return sqlite3.connect(
            self._file or ":memory:", BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )

    def _migrate(self, connection: sqlite3.Connection) -> None:
        if self._version(connection) < FORMAT_VERSION:
            connection.execute("BEGIN IMMEDIATE")
            # Read again, since another process may have migrated it meanwhile.
            for statement in _MIGRATIONS.get(self._version(connection), ()):
                connection.execute(statement)
            connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            connection.execute("COMMIT")

    def _version(self, connection: sqlite3.Connection) -> int:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise StorageError(
                f"it has format version {version}, and this Warmline reads up to "
                f"{FORMAT_VERSION}; upgrade Warmline"
            )
        return int(version)


def _configure(connection: sqlite3.Connection) -> None:
    connection.execute("PRAGMA synchronous = EXTRA")
    connection.execute("PRAGMA fullfsync = ON")  # macOS's fsync stops at the drive's cache
    connection.create_function("casefold", 1, lambda text: (text or "").casefold())
    connection.execute("PRAGMA secure_delete = ON")
    connection.execute("PRAGMA cache_size = -256")  # KiB; the system caches the file anyway
