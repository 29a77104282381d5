"""OpenAI's /v1/responses. A stored response is a transcript of its own, which children copy."""

from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from warmline.chat.prompt import PromptBuilder
from warmline.errors import NotFoundError
from warmline.server.openai.compaction import Compaction
from warmline.server.openai.response_events import ResponseRun
from warmline.server.openai.response_items import input_items
from warmline.server.openai.responses_input import Context, ContextBody, ResponseBody
from warmline.server.served import Calling, TextServer, prepare
from warmline.server.wire import EventStream, Json, json_response

router = APIRouter(prefix="/v1/responses")


@router.post("")
async def create_response(body: ResponseBody, served: TextServer, request: Request) -> Response:
    if body.background:
        served.background.check_room(served.sessions.transcripts.user)
    run = await prepare(request, partial(ResponseRun, served, body))
    if run.pending:
        served.background.start(run.pending, run.events(), run.failed, body.stream, served.hold())
        if body.stream:
            return EventStream(served.background.follow(run.pending.id))
        return json_response(run.begun())
    if body.stream:
        return EventStream(run.events(), failed=run.failed, idle=run.still_running)
    return json_response([event async for event in run.events()][-1]["response"])


@router.post("/input_tokens")
async def count_input_tokens(body: ContextBody, served: TextServer, request: Request) -> Response:
    def count() -> int:
        context = Context(served, body)
        builder = PromptBuilder(served.loaded, context.chat, context.transcript)
        return len(builder.build(context.instructions + context.messages, None).token_ids)

    tokens = await prepare(request, count)
    return json_response({"object": "response.input_tokens", "input_tokens": tokens})


@router.post("/compact")
async def compact_conversation(body: ContextBody, served: TextServer, request: Request) -> Response:
    compaction = await prepare(request, partial(Compaction, served, body))
    return json_response(await compaction.whole())


@router.get("")
def list_responses(
    caller: Calling, after: str | None = None, limit: Annotated[int, Query(ge=1, le=100)] = 20
) -> Response:
    """Newest first."""
    items: list[Json] = [
        {"id": each.id, "object": "response", "created_at": int(each.updated), "title": each.title}
        for each in caller.sessions.transcripts.summaries(kind="response")
    ]
    return _page(items, after, limit, "there is no response")


@router.get("/{id}")
def read_response(
    id: str,
    caller: Calling,
    stream: bool = False,
    starting_after: Annotated[int, Query(ge=-1)] = -1,
) -> Response:
    transcript = caller.sessions.transcripts.get(id, "response")
    if stream:
        return EventStream(caller.service.background.follow(id, starting_after))
    return json_response(caller.service.background.response_of(transcript))


@router.get("/{id}/input_items")
def list_input_items(
    id: str,
    caller: Calling,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    items = input_items(caller.sessions.transcripts.get(id, "response"))
    items = items if order == "asc" else items[::-1]
    return _page(items, after, limit, f"the response {id!r} has no input item")


def _page(items: list[Json], after: str | None, limit: int, absent: str) -> Response:
    if after is not None:
        ids = [item["id"] for item in items]
        if after not in ids:
            raise NotFoundError(f"{absent} {after!r:.200}")
        items = items[ids.index(after) + 1 :]
    page = items[:limit]
    return json_response(
        {
            "object": "list",
            "data": page,
            "has_more": len(page) < len(items),
            "first_id": page[0]["id"] if page else "",
            "last_id": page[-1]["id"] if page else "",
        }
    )


@router.post("/{id}/cancel")
def cancel_response(id: str, caller: Calling) -> Response:
    transcript = caller.sessions.transcripts.get(id, "response")
    return json_response(caller.service.background.cancel(transcript))


@router.delete("/{id}")
def delete_response(id: str, caller: Calling) -> Response:
    caller.sessions.delete(id, "response")
    caller.service.background.stop(id)
    return json_response({"id": id, "object": "response.deleted", "deleted": True})
