"""Conversations in SQLite. Each change is one statement, on disk before it returns."""

import json
import sqlite3
import threading
import time
import uuid
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from warmline.errors import ConflictError, InputError, NotFoundError, StorageError

FORMAT_VERSION = 1
MAX_ID_LENGTH = 256
BUSY_SECONDS = 30  # to wait for another process

Kind = Literal["session", "response"]

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS transcripts (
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
    PRIMARY KEY (kind, id)
);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class Mark(NamedTuple):
    """Where a turn ends: in the messages, in the rendered text, and in that text's tokens."""

    messages: int
    characters: int
    tokens: int
    length: int  # of the token ids then, with the end-of-turn token


@dataclass(frozen=True)
class TokenHistory:
    """The ids that were prefilled and sampled, which tokenizing the same text might not give."""

    tokenizer: str = ""  # a digest
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "TokenHistory":
        return replace(cls(**fields), marks=[Mark(*mark) for mark in fields["marks"]])


@dataclass(frozen=True)
class Transcript:
    id: str
    kind: Kind = "session"
    messages: list[dict[str, Any]] = field(default_factory=list)
    history: TokenHistory = field(default_factory=TokenHistory)
    adapter: str | None = None
    response: dict[str, Any] | None = None  # as the Responses API returned it
    created: float = field(default_factory=time.time)  # also the date that templates print
    revision: str | None = None  # as it was read; None if it has not been stored
    given_title: str | None = None

    @property
    def title(self) -> str:
        """The start of the first question, unless it was given one."""
        asked = (m["content"] for m in self.messages if m["role"] == "user")
        return self.given_title or " ".join(next(asked, "")[:80].split())

    @property
    def owner(self) -> str:
        """Its name in the disk cache."""
        return f"{self.kind} {self.id}"


class Summary(NamedTuple):
    id: str
    created: float
    updated: float
    adapter: str | None
    title: str
    message_count: int


class Transcripts:
    """Safe across threads and processes. With no file, nothing outlives the object."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._connection: sqlite3.Connection | None = None
        self._lock = threading.Lock()

    def get(self, id: str, kind: Kind = "session") -> Transcript:
        rows, _ = self.execute(
            "SELECT messages, history, adapter, response, created, revision, title "
            "FROM transcripts WHERE kind = ? AND id = ?",
            (kind, _checked(id)),
        )
        if not rows:
            raise NotFoundError(f"there is no {kind} {id!r}")
        messages, history, adapter, response, created, revision, title = rows[0]
        history = TokenHistory.from_json(json.loads(history))
        messages, response = json.loads(messages), json.loads(response)
        found = Transcript(id, kind, messages, history, adapter, response, created, revision)
        return found if found.title == title else replace(found, given_title=title)

    def save(self, transcript: Transcript) -> Transcript:
        """Refuses if the stored one is no longer the one that this was made from."""
        try:
            columns = {
                "revision": uuid.uuid4().hex,
                "created": transcript.created,
                "updated": time.time(),
                "adapter": transcript.adapter,
                "title": transcript.title,
                "message_count": len(transcript.messages),
                # Unescaped, so that half a surrogate pair is refused now, not at each later turn.
                "messages": json.dumps(transcript.messages, ensure_ascii=False),
                "history": json.dumps(vars(transcript.history)),
                "response": json.dumps(transcript.response),
            }
        except (TypeError, ValueError) as error:
            raise InputError(f"messages must be made of JSON's types: {error}") from error
        values = (*columns.values(), transcript.kind, _checked(transcript.id))
        names, slots = ", ".join(columns), ", ".join("?" * len(columns))
        if transcript.revision is None:
            problem = "already exists"
            _, changed = self.execute(
                f"INSERT OR IGNORE INTO transcripts ({names}, kind, id) VALUES ({slots}, ?, ?)",
                values,
            )
        else:
            problem = "was changed or deleted meanwhile, so this change was not stored"
            _, changed = self.execute(
                f"UPDATE transcripts SET ({names}) = ({slots}) "
                "WHERE kind = ? AND id = ? AND revision = ?",
                (*values, transcript.revision),
            )
        if not changed:
            raise ConflictError(f"the {transcript.kind} {transcript.id!r} {problem}")
        return replace(transcript, revision=str(columns["revision"]))

    def touch(self, transcript: Transcript) -> bool:
        """Notes that it is still being worked on. False if it was changed or deleted meanwhile."""
        statement = "UPDATE transcripts SET updated = ? WHERE kind = ? AND id = ? AND revision = ?"
        values = (time.time(), transcript.kind, transcript.id, transcript.revision)
        return bool(self.execute(statement, values)[1])

    def idle_seconds(self, transcript: Transcript) -> float:
        """Since it was last saved or touched."""
        statement = "SELECT updated FROM transcripts WHERE kind = ? AND id = ?"
        rows, _ = self.execute(statement, (transcript.kind, transcript.id))
        return time.time() - float(rows[0][0]) if rows else 0

    def delete(self, id: str, kind: Kind = "session") -> None:
        statement = "DELETE FROM transcripts WHERE kind = ? AND id = ?"
        if not self.execute(statement, (kind, _checked(id)))[1]:
            raise NotFoundError(f"there is no {kind} {id!r}")

    def summaries(self, search: str = "") -> list[Summary]:
        """Of the sessions whose title or messages hold `search`, the most recently used first."""
        rows, _ = self.execute(
            f"SELECT {', '.join(Summary._fields)} FROM transcripts WHERE kind = 'session' "
            "AND (?1 = '' OR instr(casefold(title), ?1) OR EXISTS ("
            "  SELECT 1 FROM json_each(messages)"
            "  WHERE instr(casefold(json_extract(value, '$.content')), ?1)"
            ")) ORDER BY updated DESC",
            (search.strip().casefold(),),
        )
        return [Summary(*row) for row in rows]

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
                self._connection = None

    def execute(self, statement: str, values: tuple[object, ...] = ()) -> tuple[list[Any], int]:
        """Returns the rows read, and the number changed."""
        with self._lock:
            try:
                self._connection = self._connection or self._connect()
                cursor = self._connection.execute(statement, values)
                return cursor.fetchall(), cursor.rowcount
            except UnicodeError as error:
                raise InputError(f"the text is not valid Unicode: {error}") from error
            except (sqlite3.Error, OSError) as error:
                raise StorageError(f"{self._file}: {error}; nothing was changed") from error

    def _connect(self) -> sqlite3.Connection:
        if self._file and not self._file.exists():
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file.touch(mode=0o600)
        connection = sqlite3.connect(
            self._file or ":memory:", BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        connection.execute("PRAGMA synchronous = EXTRA")
        connection.execute("PRAGMA fullfsync = ON")  # macOS's fsync stops at the drive's cache
        connection.create_function("casefold", 1, lambda text: (text or "").casefold())
        connection.execute("PRAGMA secure_delete = ON")
        connection.execute("PRAGMA cache_size = -256")  # KiB; the system caches the file anyway
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            connection.close()
            raise StorageError(
                f"{self._file} has format version {version}, and this Warmline reads up to "
                f"{FORMAT_VERSION}; upgrade Warmline"
            )
        if not version:
            connection.executescript(_SCHEMA)
        return connection


def _checked(id: object) -> str:
    if not isinstance(id, str) or not 0 < len(id) <= MAX_ID_LENGTH or not id.isprintable():
        raise InputError(f"an id must be 1 to {MAX_ID_LENGTH} printable characters, not {id!r:.80}")
    return id
