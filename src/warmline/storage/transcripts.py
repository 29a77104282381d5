"""Conversations in SQLite. Each change is one statement, on disk before it returns."""

import json
import time
import uuid
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from warmline.errors import ConflictError, InputError, NotFoundError
from warmline.storage.database import DEFAULT_USER, Database

MAX_ID_LENGTH = 256

Kind = Literal["session", "response"]

_ONE = "WHERE user = ? AND kind = ? AND id = ?"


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
    user: str = DEFAULT_USER
    model: str | None = None  # as a server named the one that last answered

    @property
    def title(self) -> str:
        """The start of the first question, unless it was given one."""
        asked = (m["content"] for m in self.messages if m["role"] == "user")
        first = next(asked, "")
        text = first if isinstance(first, str) else " ".join(p.get("text", "") for p in first)
        text = text if text.strip() or isinstance(first, str) else "An image"
        return self.given_title or " ".join(text[:80].split())

    @property
    def key(self) -> tuple[str, Kind, str]:
        return self.user, self.kind, self.id

    @property
    def owner(self) -> str:
        """Its name in the disk cache."""
        whose = "" if self.user == DEFAULT_USER else f"{self.user!r} "
        return f"{whose}{self.kind} {self.id}"


class Summary(NamedTuple):
    id: str
    created: float
    updated: float
    adapter: str | None
    title: str
    message_count: int


class Transcripts:
    """One user's: no id finds another's. A `Transcript` is saved under the user that it names."""

    def __init__(self, store: Database | Path | None, user: str = DEFAULT_USER) -> None:
        self.database = store if isinstance(store, Database) else Database(store)
        self.user, self.execute = user, self.database.execute

    def of(self, user: str) -> "Transcripts":
        return Transcripts(self.database, user)

    def get(self, id: str, kind: Kind = "session") -> Transcript:
        rows, _ = self.execute(
            "SELECT messages, history, adapter, response, created, revision, title, model "
            f"FROM transcripts {_ONE}",
            (self.user, kind, _checked(id)),
        )
        if not rows:
            raise NotFoundError(f"there is no {kind} {id!r}")
        messages, history, adapter, response, created, revision, title, model = rows[0]
        history = TokenHistory.from_json(json.loads(history))
        messages, response = json.loads(messages), json.loads(response)
        found = Transcript(id, kind, messages, history, adapter, response, created, revision)
        given_title = None if found.title == title else title
        return replace(found, given_title=given_title, user=self.user, model=model)

    def save(self, transcript: Transcript) -> Transcript:
        """Refuses if the stored one is no longer the one that this was made from."""
        try:
            columns = {
                "revision": uuid.uuid4().hex,
                "created": transcript.created,
                "updated": time.time(),
                "adapter": transcript.adapter,
                "model": transcript.model,
                "title": transcript.title,
                "message_count": len(transcript.messages),
                # Unescaped, so that half a surrogate pair is refused now, not at each later turn.
                "messages": json.dumps(transcript.messages, ensure_ascii=False),
                "history": json.dumps(vars(transcript.history)),
                "response": json.dumps(transcript.response),
            }
        except (TypeError, ValueError) as error:
            raise InputError(f"messages must be made of JSON's types: {error}") from error
        values = (*columns.values(), transcript.user, transcript.kind, _checked(transcript.id))
        names, slots = ", ".join(columns), ", ".join("?" * len(columns))
        if transcript.revision is None:
            problem = "already exists"
            _, changed = self.execute(
                f"INSERT OR IGNORE INTO transcripts ({names}, user, kind, id) "
                f"VALUES ({slots}, ?, ?, ?)",
                values,
            )
        else:
            problem = "was changed or deleted meanwhile, so this change was not stored"
            _, changed = self.execute(
                f"UPDATE transcripts SET ({names}) = ({slots}) {_ONE} AND revision = ?",
                (*values, transcript.revision),
            )
        if not changed:
            raise ConflictError(f"the {transcript.kind} {transcript.id!r} {problem}")
        return replace(transcript, revision=str(columns["revision"]))

    def touch(self, transcript: Transcript) -> bool:
        """Notes that it is still being worked on. False if it was changed or deleted meanwhile."""
        statement = f"UPDATE transcripts SET updated = ? {_ONE} AND revision = ?"
        values = (time.time(), *transcript.key, transcript.revision)
        return bool(self.execute(statement, values)[1])

    def idle_seconds(self, transcript: Transcript) -> float:
        """Since it was last saved or touched."""
        rows, _ = self.execute(f"SELECT updated FROM transcripts {_ONE}", transcript.key)
        return time.time() - float(rows[0][0]) if rows else 0

    def delete(self, id: str, kind: Kind = "session") -> None:
        if not self.execute(f"DELETE FROM transcripts {_ONE}", (self.user, kind, _checked(id)))[1]:
            raise NotFoundError(f"there is no {kind} {id!r}")

    def delete_unused(self, kind: Kind, seconds: float) -> list[Transcript]:
        """Every user's that have not changed for that long. Gives their names alone."""
        old, values = (
            "FROM transcripts WHERE kind = ? AND updated < ?",
            (kind, time.time() - seconds),
        )
        rows, _ = self.execute(f"SELECT user, id {old}", values)
        if rows:
            self.execute(f"DELETE {old}", values)
        return [Transcript(id, kind, user=user) for user, id in rows]

    def summaries(self, search: str = "", kind: Kind = "session") -> list[Summary]:
        """Of those whose title or messages hold `search`, the most recently used first."""
        rows, _ = self.execute(
            f"SELECT {', '.join(Summary._fields)} FROM transcripts WHERE user = ?2 AND kind = ?3 "
            "AND (?1 = '' OR instr(casefold(title), ?1) OR EXISTS ("
            "  SELECT 1 FROM json_tree(messages)"
            "  WHERE key IN ('content', 'text') AND type = 'text' AND instr(casefold(atom), ?1)"
            ")) ORDER BY updated DESC",
            (search.strip().casefold(), self.user, kind),
        )
        return [Summary(*row) for row in rows]

    def close(self) -> None:
        self.database.close()


def _checked(id: object) -> str:
    if not isinstance(id, str) or not 0 < len(id) <= MAX_ID_LENGTH or not id.isprintable():
        raise InputError(f"an id must be 1 to {MAX_ID_LENGTH} printable characters, not {id!r:.80}")
    return id
