"""/v1/sessions. Turns are sent to /v1/chat/completions with a `session_id`."""

from fastapi import APIRouter, Response
from pydantic import Field

from warmline.server.served import Served, Server
from warmline.server.wire import Body, Json, json_response

router = APIRouter(prefix="/v1/sessions")


class NewSession(Body):
    """With `messages`, an import."""

    id: str | None = None
    system: str | None = None
    adapter: str | None = None
    messages: list[Json] | None = None


class Fork(Body):
    id: str | None = None


class Rewind(Body):
    turns: int = Field(1, ge=0)


@router.post("")
def create_session(served: Server, body: NewSession | None = None) -> Response:
    body, sessions = body or NewSession(), served.loaded.sessions
    if body.messages is None:
        served.loaded.adapters.get(body.adapter)
        return _whole(served, sessions.create(body.id, body.system, body.adapter).id)
    return _whole(served, sessions.restore(body.model_dump(), None).id)


@router.get("")
def list_sessions(served: Server) -> Response:
    summaries = served.loaded.sessions.transcripts.summaries()
    data = [{"object": "session"} | summary._asdict() for summary in summaries]
    return json_response({"object": "list", "data": data})


@router.post("/{id:path}/fork")
def fork_session(id: str, served: Server, body: Fork | None = None) -> Response:
    return _whole(served, served.loaded.sessions.fork(id, body.id if body else None).id)


@router.post("/{id:path}/rewind")
def rewind_session(id: str, served: Server, body: Rewind | None = None) -> Response:
    return _whole(served, served.loaded.sessions.rewind(id, body.turns if body else 1).id)


@router.get("/{id:path}")
def read_session(id: str, served: Server) -> Response:
    return _whole(served, id)


@router.delete("/{id:path}")
def delete_session(id: str, served: Server) -> Response:
    served.loaded.sessions.delete(id)
    return json_response({"id": id, "object": "session.deleted", "deleted": True})


def _whole(served: Served, id: str) -> Response:
    return json_response({"object": "session"} | served.loaded.sessions.export(id))
