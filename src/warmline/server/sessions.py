"""/v1/sessions. Turns are sent to /v1/chat/completions with a `session_id`."""

from dataclasses import replace

from fastapi import APIRouter, Response
from pydantic import Field

from warmline.errors import NotFoundError
from warmline.server.served import Calling
from warmline.server.wire import Body, Json, json_response
from warmline.storage.sessions import as_export, storable, with_system, without_last_turns
from warmline.storage.transcripts import Transcript

MAX_TITLE_LENGTH = 256

router = APIRouter(prefix="/v1/sessions")


class NewSession(Body):
    """With `messages`, an import."""

    id: str | None = None
    system: str | None = None
    adapter: str | None = None
    messages: list[Json] | None = None


class Conditional(Body):
    revision: str | None = None  # as the client last read it; a 409 if it has changed since


class Fork(Conditional):
    id: str | None = None
    title: str | None = Field(default=None, max_length=MAX_TITLE_LENGTH)
    turns: int = Field(default=0, ge=0)  # the last ones, which the copy leaves out


class Rewind(Conditional):
    turns: int = Field(default=1, ge=0)


class Change(Conditional):
    title: str | None = Field(default=None, max_length=MAX_TITLE_LENGTH)
    system: str | None = None
    append: list[Json] = Field(default_factory=list)  # messages to store without a reply


@router.post("")
def create_session(caller: Calling, body: NewSession | None = None) -> Response:
    body, sessions = body or NewSession(), caller.sessions
    if body.messages is None:
        adapters = [choice.adapter for choice in caller.service.catalog.choices()]
        if body.adapter is not None and body.adapter not in adapters:
            raise NotFoundError(f"there is no adapter {body.adapter!r:.200}")
        return _whole(sessions.create(body.id, body.system, body.adapter))
    return _whole(sessions.restore(body.model_dump(), None))


@router.get("")
def list_sessions(caller: Calling, q: str = "") -> Response:
    summaries = caller.sessions.transcripts.summaries(q)
    data = [{"object": "session"} | summary._asdict() for summary in summaries]
    return json_response({"object": "list", "data": data})


@router.post("/{id:path}/fork")
def fork_session(id: str, caller: Calling, body: Fork | None = None) -> Response:
    body, sessions = body or Fork(), caller.sessions
    copy = without_last_turns(sessions.at_revision(id, body.revision), body.turns)
    copy = replace(copy, given_title=body.title or copy.given_title)
    return _whole(sessions.save_fork(copy, body.id))


@router.post("/{id:path}/rewind")
def rewind_session(id: str, caller: Calling, body: Rewind | None = None) -> Response:
    body = body or Rewind()
    return _whole(caller.sessions.rewind(id, body.turns, body.revision))


@router.get("/{id:path}")
def read_session(id: str, caller: Calling) -> Response:
    return _whole(caller.sessions.transcripts.get(id))


@router.patch("/{id:path}")
def change_session(id: str, caller: Calling, body: Change) -> Response:
    sessions = caller.sessions
    transcript = sessions.at_revision(id, body.revision)
    if body.title is not None:
        transcript = replace(transcript, given_title=" ".join(body.title.split()))
    if body.system is not None:
        transcript = with_system(transcript, body.system)
    transcript = replace(transcript, messages=[*transcript.messages, *storable(body.append)])
    return _whole(sessions.transcripts.save(transcript))


@router.delete("/{id:path}")
def delete_session(id: str, caller: Calling) -> Response:
    caller.sessions.delete(id)
    return json_response({"id": id, "object": "session.deleted", "deleted": True})


def _whole(transcript: Transcript) -> Response:
    # A reply that hit the length limit has no end-of-turn token.
    cut_off = [mark.messages - 1 for mark in transcript.history.marks if mark.tokens == mark.length]
    extras = {"title": transcript.title, "revision": transcript.revision, "cut_off": cut_off}
    model = {"model": transcript.model} if transcript.model else {}
    return json_response({"object": "session"} | as_export(transcript) | extras | model)
