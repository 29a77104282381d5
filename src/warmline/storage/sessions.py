"""What can be done to a stored session without a model."""

import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from warmline.errors import ConflictError, InputError, NotFoundError, check_integer, check_number
from warmline.inputs.chat_template import Message, normalize_messages
from warmline.storage.database import FORMAT_VERSION
from warmline.storage.disk_cache import DiskCache
from warmline.storage.transcripts import Kind, TokenHistory, Transcript, Transcripts

EXPORT_FORMAT = "warmline-session"


class Sessions:
    def __init__(self, transcripts: Transcripts, disk_cache: DiskCache) -> None:
        self.transcripts = transcripts
        self._disk_cache = disk_cache

    def of(self, user: str) -> "Sessions":
        return Sessions(self.transcripts.of(user), self._disk_cache)

    def create(self, id: str | None, system: str | None, adapter: str | None) -> Transcript:
        if not isinstance(system, str | None):
            raise InputError(f"system must be text, not {system!r:.80}")
        messages = [] if system is None else [{"role": "system", "content": system}]
        new = Transcript(
            _or_new(id), messages=messages, adapter=adapter, user=self.transcripts.user
        )
        return self.transcripts.save(new)

    def open(self, id: str | None, system: str | None, adapter: str | None) -> Transcript:
        """Creates it if need be. What is given must agree with what is stored."""
        id = _or_new(id)
        with suppress(NotFoundError):
            return self._agreeing(self.transcripts.get(id), system, adapter)
        with suppress(ConflictError):  # another process has just created it
            return self.create(id, system, adapter)
        return self._agreeing(self.transcripts.get(id), system, adapter)

    def save_turn(self, transcript: Transcript) -> None:
        try:
            self.transcripts.save(transcript)
        except ConflictError:
            try:
                self.transcripts.of(transcript.user).get(transcript.id, transcript.kind)
            except NotFoundError:  # it was deleted while this turn was writing blocks
                self._disk_cache.forget(transcript.owner)
            raise

    def at_revision(self, id: str, revision: str | None) -> Transcript:
        """Refuses if the caller, who last saw `revision`, has missed a change."""
        transcript = self.transcripts.get(id)
        if revision not in (None, transcript.revision):
            raise ConflictError(f"the session {id!r} has changed since revision {revision!r:.80}")
        return transcript

    def fork(self, id: str, new_id: str | None) -> Transcript:
        return self.save_fork(self.transcripts.get(id), new_id)

    def save_fork(self, original: Transcript, new_id: str | None) -> Transcript:
        copy = self.transcripts.save(replace(original, id=_or_new(new_id), revision=None))
        self._disk_cache.inherit(original.owner, copy.owner)
        return copy

    def rewind(self, id: str, turns: int, revision: str | None = None) -> Transcript:
        transcript = self.at_revision(id, revision)
        shorter = without_last_turns(transcript, turns)
        return self.transcripts.save(shorter) if turns else transcript

    def delete(self, id: str, kind: Kind = "session") -> None:
        owner = self.transcripts.get(id, kind).owner
        self.transcripts.delete(id, kind)
        self._disk_cache.forget(owner)

    def expire_responses(self, seconds: float) -> None:
        if expired := self.transcripts.delete_unused("response", seconds):
            self._disk_cache.forget(*(transcript.owner for transcript in expired))

    def export(self, id: str) -> dict[str, Any]:
        return as_export(self.transcripts.get(id))

    def restore(self, exported: object, id: str | None) -> Transcript:
        """Imports what `export` gave. Only `messages` is needed."""
        if not isinstance(exported, Mapping) or not isinstance(exported.get("messages"), list):
            raise InputError("an exported session is a JSON object with a list of messages")
        if exported.get("system") is not None:
            raise InputError("give system or messages, not both; it can be the first message")
        check_integer("the export's version", exported.get("version", 1), 1, FORMAT_VERSION)
        created, adapter = exported.get("created", time.time()), exported.get("adapter")
        check_number("the export's created", created, 0, 1e11)
        if not isinstance(adapter, str | None):
            raise InputError("the export's adapter must be a name")
        return self.transcripts.save(
            Transcript(
                _or_new(exported.get("id") if id is None else id),
                messages=storable(exported["messages"]),
                history=_read_history(exported.get("history")),
                adapter=adapter,
                created=created,
                user=self.transcripts.user,
                given_title=title if isinstance(title := exported.get("title"), str) else None,
            )
        )

    def _agreeing(self, found: Transcript, system: str | None, adapter: str | None) -> Transcript:
        if system is not None and found.messages[:1] != [{"role": "system", "content": system}]:
            raise InputError(f"the session {found.id!r} exists, with another system message")
        if adapter is not None and adapter != found.adapter:
            raise InputError(f"the session {found.id!r} exists, with the adapter {found.adapter!r}")
        return found


def as_export(transcript: Transcript) -> dict[str, Any]:
    history = transcript.history
    has_parts = any(isinstance(message.get("content"), list) for message in transcript.messages)
    return {
        "format": EXPORT_FORMAT,
        "version": 2 if has_parts else 1,  # the earliest that can hold it
        "id": transcript.id,
        "created": transcript.created,
        "adapter": transcript.adapter,
        "messages": transcript.messages,
        "history": vars(history) | {"marks": [list(mark) for mark in history.marks]},
    } | ({"title": transcript.given_title} if transcript.given_title else {})


def with_system(transcript: Transcript, text: str) -> Transcript:
    """Sets the system message; an empty one is removed."""
    old = transcript.messages
    others = old[1:] if old and old[0]["role"] == "system" else old
    messages = [{"role": "system", "content": text}, *others] if text else others
    return replace(transcript, messages=messages, history=TokenHistory())


def without_last_turns(transcript: Transcript, turns: int) -> Transcript:
    """Removes the last `turns` messages of the user's, and all that followed them."""
    asked = [index for index, m in enumerate(transcript.messages) if m["role"] == "user"]
    check_integer("turns", turns, 0)
    if turns > len(asked):
        raise InputError(f"can't take back {turns} of the session's {len(asked)} turns")
    if not turns:
        return transcript
    kept, history = asked[-turns], transcript.history
    marks = [mark for mark in history.marks if mark.messages <= kept]
    history = replace(
        history,
        text=history.text[: max((mark.characters for mark in marks), default=0)],
        token_ids=history.token_ids[: marks[-1].length if marks else 0],
        marks=marks,
    )
    return replace(transcript, messages=transcript.messages[:kept], history=history)


def storable(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Checked, and as they were given but with their content as text, unless it has images."""
    normal = [] if messages == [] else normalize_messages(messages)
    return [{**m, "content": n["content"]} for m, n in zip(messages, normal, strict=True)]


def _or_new(id: str | None) -> str:
    return uuid.uuid4().hex[:16] if id is None else id


def _read_history(fields: Any) -> TokenHistory:
    try:
        history = TokenHistory() if fields is None else TokenHistory.from_json(fields)
        numbers = [*history.token_ids, *(number for mark in history.marks for number in mark)]
        if (
            isinstance(history.tokenizer + history.text, str)
            and isinstance(history.token_ids, list)
            and all(type(number) is int and number >= 0 for number in numbers)
            and all(mark.tokens <= len(history.token_ids) for mark in history.marks)
            and all(mark.characters <= len(history.text) for mark in history.marks)
        ):
            return history
    except (TypeError, KeyError):
        pass
    raise InputError("the export's history is damaged; remove it to import the messages alone")
