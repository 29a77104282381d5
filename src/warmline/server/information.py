"""Routes that tell about the server and its model, in vLLM's shapes."""

from datetime import UTC, datetime
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import StrictInt

from warmline.chat.prompt import prompt_tokens
from warmline.server.catalog import Choice
from warmline.server.failures import Failure
from warmline.server.openai.chat_completions import ChatFields
from warmline.server.served import Calling, Served, Server, prepare
from warmline.server.wire import Body, Json, json_response
from warmline.system.version import VERSION

router = APIRouter()


class TokenizeText(Body):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(ChatFields):
    model: str | None = None
    return_token_strs: bool = False


class Detokenize(Body):
    model: str | None = None
    tokens: list[StrictInt]


# The first four run on the event loop, so that they answer even when every thread is busy.
@router.get("/health")
async def health(caller: Calling) -> Response:
    if not caller.service.is_healthy:
        raise Failure(503, "the engine has stopped")
    return json_response({"status": "ok"})


@router.get("/metrics")
async def metrics(caller: Calling) -> Response:
    return Response(caller.service.metrics.text(), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/models")
@router.get("/v1/models/", include_in_schema=False)
async def list_models(
    caller: Calling,
    after_id: str | None = None,
    before_id: str | None = None,
    limit: Annotated[int | None, Query(ge=1)] = None,
) -> Response:
    """Both SDKs ask here, so the list has the fields of both, and Anthropic's paging."""
    catalog = caller.service.catalog
    await catalog.refresh()
    choices = {choice.name: choice for choice in catalog.choices()}
    names = list(choices)
    if unknown := [id for id in (after_id, before_id) if id and id not in choices]:
        raise Failure(404, f"the model {unknown[0]!r:.200} does not exist", "model_not_found")
    start = names.index(after_id) + 1 if after_id else 0
    names = names[start : names.index(before_id) if before_id else None]
    page = names[-limit:] if before_id and limit else names[:limit]
    return json_response(
        {
            "object": "list",
            "data": [_card(choices[name], caller.service.started) for name in page],
            "has_more": len(page) < len(names),
            "first_id": page[0] if page else None,
            "last_id": page[-1] if page else None,
        }
    )


@router.get("/v1/models/{name:path}")
async def read_model(name: str, caller: Calling) -> Response:
    return json_response(_card(await caller.service.catalog.find(name), caller.service.started))


@router.get("/version")
async def read_version() -> Response:
    return json_response({"version": VERSION})


@router.post("/tokenize")
async def tokenize(body: TokenizeText | TokenizeChat, served: Server, request: Request) -> Response:
    return await prepare(request, partial(_tokenize, served, body))


def _tokenize(served: Served, body: TokenizeText | TokenizeChat) -> Response:
    plan = served.loaded.plan
    if isinstance(body, TokenizeChat):
        tokens = prompt_tokens(served.loaded, body.chat())
    else:
        tokens = served.loaded.encode(body.prompt, body.add_special_tokens)
    texts = [*map(plan.tokenizer.token_text, tokens)] if body.return_token_strs else None
    length = plan.model_config.context_length
    return json_response(
        {"count": len(tokens), "max_model_len": length, "tokens": tokens, "token_strs": texts}
    )


@router.post("/detokenize")
def detokenize(body: Detokenize, served: Server) -> Response:
    served.loaded.model_config.check_tokens("tokens", body.tokens)
    return json_response({"prompt": served.loaded.tokenizer.decode(body.tokens)})


@router.get("/tokenizer_info")
def tokenizer_info(served: Server) -> Response:
    plan = served.loaded.plan
    return json_response(
        {
            **plan.tokenizer.special,
            "tokenizer_class": "PreTrainedTokenizerFast",
            "chat_template": plan.template.sources.get("default"),
            "model_max_length": plan.model_config.context_length,
        }
    )


def _card(choice: Choice, started: int) -> Json:
    name, length = choice.name, choice.base.context_length or choice.base.options.max_model_len
    return {
        "id": name,
        "object": "model",
        "created": started,
        "owned_by": "warmline",
        "parent": choice.base.name if choice.adapter else None,
        "max_model_len": length,
        # Anthropic's.
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(started, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": length,
    }
