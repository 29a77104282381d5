"""Reranking as Jina and Cohere have it, and vLLM's /score and /classify."""

import time
from collections.abc import Iterator
from typing import Annotated, ClassVar

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, Field

from warmline.server.pooling import LIMITED, Pooled, Texts, list_response, run_job
from warmline.server.served import PoolingServer
from warmline.server.wire import Body, Json

router = APIRouter()


class Document(Body):
    text: str


class RerankBody(Pooled):
    unsupported: ClassVar = Pooled.unsupported | {
        "max_chunks_per_doc": (1,),
        "rank_fields": (["text"],),
    }

    query: str
    documents: Annotated[list[str | Document], LIMITED]
    top_n: int = Field(0, ge=0)  # 0 is all
    return_documents: bool = True
    max_tokens_per_doc: int | None = Field(None, ge=1)


class ScoreBody(Pooled):
    queries: Texts = Field(validation_alias=AliasChoices("text_1", "queries", "data_1"))
    documents: Texts = Field(validation_alias=AliasChoices("text_2", "documents", "data_2"))


class ClassifyBody(Pooled):
    unsupported: ClassVar = Pooled.unsupported | {"add_special_tokens": (True,)}

    input: Texts


@router.post("/v1/rerank")
@router.post("/v2/rerank")
@router.post("/rerank")
async def rerank(body: RerankBody, served: PoolingServer, http: Request) -> Response:
    texts = [item if isinstance(item, str) else item.text for item in body.documents]

    def results() -> Iterator[Json]:
        ranked = sorted(enumerate(job.results()), key=lambda pair: -pair[1])
        for index, score in ranked[: body.top_n or None]:
            document = {"document": {"text": texts[index]}} if body.return_documents else {}
            yield {"index": index, "relevance_score": score, **document}

    job, fields = await run_job(
        http, served, body, lambda pooler: pooler.score(body.query, texts, body.max_tokens_per_doc)
    )
    return await list_response(fields, "results", results)


@router.post("/score")
@router.post("/v1/score")
async def score(body: ScoreBody, served: PoolingServer, http: Request) -> Response:
    def data() -> Iterator[Json]:
        for index, score in enumerate(job.results()):
            yield {"index": index, "object": "score", "score": score}

    job, fields = await run_job(http, served, body, lambda p: p.score(body.queries, body.documents))
    return await list_response(_as_list(fields), "data", data)


@router.post("/classify")
async def classify(body: ClassifyBody, served: PoolingServer, http: Request) -> Response:
    def data() -> Iterator[Json]:
        for index, found in enumerate(map(job.wrap, job.results())):
            probs = found.probs
            yield {"index": index, "label": found.label, "probs": probs, "num_classes": len(probs)}

    job, fields = await run_job(http, served, body, lambda pooler: pooler.classify(body.input))
    return await list_response(_as_list(fields), "data", data)


def _as_list(fields: Json) -> Json:
    return fields | {"object": "list", "created": int(time.time())}
