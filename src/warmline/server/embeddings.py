"""OpenAI's /v1/embeddings, and Ollama's /api/embed and /api/embeddings."""

import base64
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, Field, StrictInt

from warmline.engine.request import ModelConfig
from warmline.errors import InputError
from warmline.outputs import EmbeddingOutput
from warmline.pooling_params import PoolingParams
from warmline.runtime.pooling import Pooler, PoolingJob, Vector
from warmline.runtime.prompt_lists import as_batch
from warmline.server.pooling import LIMITED, Pooled, Texts, list_response, run_job
from warmline.server.served import PoolingServer
from warmline.server.wire import Json, json_response

router = APIRouter()

_INPUT_TYPES = {"search_query": "query", "search_document": "document", "passage": "document"}


class Embedded(Pooled):
    # From vLLM, Voyage and Jina. A client would misread the vectors if these were ignored.
    unsupported: ClassVar = Pooled.unsupported | {
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "output_dtype": ("float",),
        "embedding_type": ("float",),
        "late_chunking": (False,),
    }

    dimensions: int | None = Field(
        None, validation_alias=AliasChoices("dimensions", "output_dimension")
    )
    normalize: bool | None = Field(None, validation_alias=AliasChoices("normalize", "normalized"))
    input_type: str | None = None  # Cohere's and Voyage's name for prompt_name

    def params(self) -> PoolingParams:
        name = self.prompt_name or _INPUT_TYPES.get(self.input_type or "", self.input_type)
        return replace(
            super().params(), dimensions=self.dimensions, normalize=self.normalize, prompt_name=name
        )


class EmbeddingsBody(Embedded):
    input: Annotated[str | list[str] | list[StrictInt] | list[list[StrictInt]], LIMITED]
    encoding_format: Literal["float", "base64"] = "float"
    add_special_tokens: bool = True  # if not, token ids need none


class OllamaEmbedBody(Embedded):
    input: Texts
    normalize: bool | None = True


class OllamaEmbeddingsBody(Embedded):
    prompt: str


@router.post("/v1/embeddings")
async def embeddings(body: EmbeddingsBody, served: PoolingServer, http: Request) -> Response:
    def make(pooler: Pooler) -> PoolingJob[Vector, EmbeddingOutput]:
        pooler.check_embeds()
        for index, item in enumerate(as_batch(body.input)):
            _check_input(index, item, served.loaded.model_config, body.add_special_tokens)
        return pooler.embed(body.input)

    def data() -> Iterator[Json]:
        for index, vector in enumerate(job.results()):
            encoded = _base64(vector) if body.encoding_format == "base64" else vector.tolist()
            yield {"object": "embedding", "index": index, "embedding": encoded}

    job, fields = await run_job(http, served, body, make)
    return await list_response(fields | {"object": "list"}, "data", data)


@router.post("/api/embed")
async def ollama_embed(body: OllamaEmbedBody, served: PoolingServer, http: Request) -> Response:
    job, fields = await run_job(http, served, body, lambda pooler: pooler.embed(body.input))
    fields = {
        "model": fields["model"],
        "total_duration": int((time.monotonic() - served.record.started) * 1e9),
        "load_duration": int((served.record.load_seconds or 0) * 1e9),
        "prompt_eval_count": fields["usage"]["prompt_tokens"],
    }
    return await list_response(fields, "embeddings", lambda: (v.tolist() for v in job.results()))


@router.post("/api/embeddings")
async def ollama_embeddings(
    body: OllamaEmbeddingsBody, served: PoolingServer, http: Request
) -> Response:
    job, _ = await run_job(http, served, body, lambda pooler: pooler.embed(body.prompt))
    return json_response({"embedding": job.results()[0].tolist()})


def _base64(vector: Vector) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()


def _check_input(index: int, item: Any, model: ModelConfig, has_special_tokens: bool) -> None:
    """Another tokenizer's ids would give a vector that looks fine, and means nothing."""
    if isinstance(item, str):
        if not has_special_tokens:
            raise InputError("add_special_tokens: false is supported only with token ids")
        return
    before, after = model.tokenizer.frame.single if has_special_tokens else ([], [])
    if max(item, default=0) >= model.vocabulary:
        problem = f"has the token id {max(item)}, outside the vocabulary of {model.vocabulary:,}"
    elif item[: len(before)] != before or item[len(item) - len(after) :] != after:
        problem = (
            f"lacks this model's special tokens, {before} before the text and {after} after it "
            "(add_special_tokens: false allows that)"
        )
    else:
        return
    raise InputError(
        f"input {index} {problem}, so its ids seem to be another tokenizer's. Send text instead: "
        "LangChain's OpenAIEmbeddings sends OpenAI's ids unless check_embedding_ctx_length=False"
    )
