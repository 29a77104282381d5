"""/v1/sessions. Turns are sent to /v1/chat/completions with a `session_id`."""

from dataclasses import replace

from fastapi import APIRouter, Response
from pydantic import Field

from warmline.server.served import Server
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
    title: str | None = Field(None, max_length=MAX_TITLE_LENGTH)
    turns: int = Field(0, ge=0)  # the last ones, which the copy leaves out


class Rewind(Conditional):
    turns: int = Field(1, ge=0)


class Change(Conditional):
    title: str | None = Field(None, max_length=MAX_TITLE_LENGTH)
    system: str | None = None
    append: list[Json] = Field(default_factory=list)  # messages to store without a reply


@router.post("")
def create_session(served: Server, body: NewSession | None = None) -> Response:
    body, sessions = body or NewSession(), served.loaded.sessions
    if body.messages is None:
        served.loaded.adapters.get(body.adapter)
        return _whole(sessions.create(body.id, body.system, body.adapter))
    return _whole(sessions.restore(body.model_dump(), None))


@router.get("")
def list_sessions(served: Server, q: str = "") -> Response:
    summaries = served.loaded.sessions.transcripts.summaries(q)
    data = [{"object": "session"} | summary._asdict() for summary in summaries]
    return json_response({"object": "list", "data": data})


@router.post("/{id:path}/fork")
def fork_session(id: str, served: Server, body: Fork | None = None) -> Response:
    body, sessions = body or Fork(), served.loaded.sessions
    copy = without_last_turns(sessions.at_revision(id, body.revision), body.turns)
    copy = replace(copy, given_title=body.title or copy.given_title)
    return _whole(sessions.save_fork(copy, body.id))


@router.post("/{id:path}/rewind")
def rewind_session(id: str, served: Server, body: Rewind | None = None) -> Response:
    body = body or Rewind()
    return _whole(served.loaded.sessions.rewind(id, body.turns, body.revision))


@router.get("/{id:path}")
def read_session(id: str, served: Server) -> Response:
    return _whole(served.loaded.sessions.transcripts.get(id))


@router.patch("/{id:path}")
def change_session(id: str, served: Server, body: Change) -> Response:
    sessions = served.loaded.sessions
    transcript = sessions.at_revision(id, body.revision)
    if body.title is not None:
        transcript = replace(transcript, given_title=" ".join(body.title.split()))
    if body.system is not None:
        transcript = with_system(transcript, body.system)
    transcript = replace(transcript, messages=[*transcript.messages, *storable(body.append)])
    return _whole(sessions.transcripts.save(transcript))


@router.delete("/{id:path}")
def delete_session(id: str, served: Server) -> Response:
    served.loaded.sessions.delete(id)
    return json_response({"id": id, "object": "session.deleted", "deleted": True})


def _whole(transcript: Transcript) -> Response:
    # A reply that hit the length limit has no end-of-turn token.
    cut_off = [mark.messages - 1 for mark in transcript.history.marks if mark.tokens == mark.length]
    extras = {"title": transcript.title, "revision": transcript.revision, "cut_off": cut_off}
    return json_response({"object": "session"} | as_export(transcript) | extras)
