"""Embedding, scoring and classifying: a request for each text, and results from their vectors."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from warmline.engine.request import Request, RequestOptions
from warmline.errors import InputError
from warmline.inputs.pooling_prompts import ChatPrompts, Limit, PlainPrompts, PoolingPrompt
from warmline.models.pooling import POOLING_ADVICE, PoolingConfig
from warmline.outputs import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    ScoringOutput,
)
from warmline.pooling_params import PoolingParams
from warmline.runtime.loaded_model import LoadedModel
from warmline.runtime.prompt_lists import Names, as_batch, one_each, token_ids
from warmline.runtime.short_texts import FLOAT_PROGRAM, is_short
from warmline.sampling_params import SamplingParams

T = TypeVar("T")
U = TypeVar("U")
Vector = NDArray[np.float32]

_PROMPT_ALIASES = {"query": ("query",), "document": ("document", "passage", "corpus")}


@dataclass(frozen=True)
class PoolingJob(Generic[T, U]):
    """Run its `requests`, then read `results`, or `outputs` for the public form."""

    requests: list[Request]
    groups: list[list[Request]]  # for each result, those that it is made from
    finish: Callable[..., T]  # takes their vectors
    wrap: Callable[[T], U]

    def results(self) -> list[T]:
        return [self.finish(*(request.vectors[0] for request in group)) for group in self.groups]

    def outputs(self) -> list[PoolingRequestOutput[U]]:
        return [
            PoolingRequestOutput(
                request_id=group[-1].id,
                outputs=self.wrap(result),
                prompt_token_ids=[token for request in group for token in request.prompt_tokens],
                num_cached_tokens=sum(r.choices[0].sequence.cached_tokens for r in group),
            )
            for group, result in zip(self.groups, self.results(), strict=True)
        ]


class Pooler:
    """Makes the jobs of one call. All its inputs are checked before any runs."""

    def __init__(self, loaded: LoadedModel, params: object = None, adapter: Names = None) -> None:
        if not isinstance(params, PoolingParams | None):
            raise InputError(f"pooling_params must be PoolingParams, not {params!r:.80}")
        self._loaded, self._params, self._adapter = loaded, params or PoolingParams(), adapter
        self._config = loaded.plan.pooling or PoolingConfig()
        self._no_reply = SamplingParams(max_tokens=0, seed=0)
        most, asked = loaded.model_config.context_length, self._params.truncate_prompt_tokens
        if asked and asked > most:
            raise InputError(f"truncate_prompt_tokens is {asked}, but the model reads only {most}")
        self._limit = Limit(asked if asked and asked > 0 else most, bool(asked))

    def check_embeds(self) -> None:
        self._require("embed", self._config.task == "embed", "use_activation")

    @property
    def width(self) -> int:
        """Of the vectors that it gives."""
        asked, whole = self._params.dimensions, self._loaded.plan.program.result.width
        if asked and asked > whole:
            raise InputError(f"dimensions is {asked}, but the model has only {whole}")
        return min(whole, asked or self._config.dimensions or whole)

    def embed(self, inputs: Any) -> PoolingJob[Vector, EmbeddingOutput]:
        batch = _listed(inputs, "embed")
        return self.embed_prompts(self.prompts_to_embed(batch), len(batch))

    def prompts_to_embed(self, inputs: list[Any]) -> Iterator[PoolingPrompt]:
        self.check_embeds()
        return self._tokenized(inputs, self._prompt())

    def embed_prompts(
        self, prompts: Iterable[PoolingPrompt], count: int
    ) -> PoolingJob[Vector, EmbeddingOutput]:
        params = self._params
        normalizes = self._config.normalize if params.normalize is None else params.normalize
        finish = partial(_shortened, self.width, normalizes)
        requests = self._requests(prompts, count, self._adapter, "input")
        groups = [[request] for request in requests]
        return PoolingJob(requests, groups, finish, lambda vector: EmbeddingOutput(vector.tolist()))

    def classify(self, inputs: Any) -> PoolingJob[list[float], ClassificationOutput]:
        self._require("classify", self._config.task == "classify", "dimensions", "normalize")
        requests = self._text_requests(_listed(inputs, "classify"), self._prompt(), self._adapter)
        kind, labels = self._config.label_activation, self._config.labels
        return PoolingJob(
            requests,
            [[request] for request in requests],
            lambda logits: self._activate(kind, logits),
            lambda probs: ClassificationOutput(probs, labels[probs.index(max(probs))]),
        )

    def score(
        self, queries: Any, documents: Any, document_tokens: int | None = None
    ) -> PoolingJob[float, ScoringOutput]:
        """One query for all the documents, or one for each. A document may be cut to a length."""
        config = self._config
        queries, documents = _listed(queries, "score"), _listed(documents, "score")
        if len(queries) not in (1, len(documents)):
            raise InputError(
                f"there are {len(queries)} queries and {len(documents)} documents; "
                "give one query, or one for each document"
            )
        if document_tokens:
            documents = [self._loaded.tokenizer.start_of(d, document_tokens) for d in documents]
        if config.task == "embed":
            return self._similarities(queries, documents)
        self._require("score", bool(config.answers), "dimensions", "normalize")
        if odd := [text for text in (*queries, *documents) if not isinstance(text, str)]:
            raise InputError(f"a reranker's query and documents must be text, not {odd[0]!r:.80}")
        queries = queries * (len(documents) // len(queries))
        prompts = self._prompts.pairs(queries, documents, self._prompt(), self._limit)
        requests = self._requests(prompts, len(documents), self._adapter, "document")

        def finish(logits: Vector) -> float:
            yes, *no = (logits[index] for index in config.answers)
            return self._activate(config.score_activation, np.array([yes - sum(no)]))[0]

        return PoolingJob(requests, [[request] for request in requests], finish, ScoringOutput)

    def _similarities(
        self, queries: list[Any], documents: list[Any]
    ) -> PoolingJob[float, ScoringOutput]:
        """An embedding model's scores. A query is read once for each adapter."""
        self._require("score", True, "use_activation", "normalize")
        names = one_each(self._adapter, documents, "adapters")
        is_shared = len(queries) == 1 and all(name == names[0] for name in names)
        queries = queries if is_shared else queries * (len(documents) // len(queries))
        prompt = self._prompt("query")
        asked = self._text_requests(queries, prompt, names[: len(queries)], "query")
        read = self._text_requests(documents, self._named_prompt("document"), names, "document")
        groups = [[asked[0 if is_shared else i], request] for i, request in enumerate(read)]
        kind = self._config.similarity
        final = partial(_shortened, self.width, self._config.normalize or kind == "cosine")
        return PoolingJob(
            [*asked, *read], groups, lambda a, b: _compare(kind, final(a), final(b)), ScoringOutput
        )

    def _require(self, job: str, is_possible: bool, *meaningless: str) -> None:
        if not is_possible:
            advice = POOLING_ADVICE[self._config.task if self._loaded.plan.pools else None]
            raise InputError(f"{self._loaded.plan.name} can't {job}: {advice}")
        for name in meaningless:
            if getattr(self._params, name) is not None:
                raise InputError(f"{name} has no meaning when this model is asked to {job}")

    @property
    def _prompts(self) -> PlainPrompts | ChatPrompts:
        config, plan = self._config, self._loaded.plan
        if config.chat_variables is not None:
            return ChatPrompts(plan.tokenizer, plan.pooling_template, config.chat_variables)
        return PlainPrompts(plan.tokenizer, config.lowercase, config.include_prompt)

    def _prompt(self, role: str = "") -> str:
        if self._params.prompt is not None:
            return self._params.prompt
        return self._named_prompt(self._params.prompt_name or role)

    def _named_prompt(self, name: str) -> str:
        """Any model takes "query" and "document", which mean its default if it has no others."""
        prompts = self._config.prompts
        if name and name not in prompts and name not in _PROMPT_ALIASES:
            known = ", ".join({**_PROMPT_ALIASES, **prompts})
            raise InputError(f"this model has no prompt named {name!r:.80}; it has {known}")
        found = (prompts[alias] for alias in _PROMPT_ALIASES.get(name, [name]) if alias in prompts)
        return next(found, self._config.default_prompt)

    def _text_requests(
        self, inputs: list[Any], prompt: str, adapter: Names, noun: str = "input"
    ) -> list[Request]:
        return self._requests(self._tokenized(inputs, prompt), len(inputs), adapter, noun)

    def _tokenized(self, inputs: list[Any], prompt: str) -> Iterator[PoolingPrompt]:
        inputs = [_unwrapped(item) for item in inputs]
        texts = [item for item in inputs if isinstance(item, str)]
        encoded = self._prompts.texts(texts, prompt, self._limit)
        return (next(encoded) if isinstance(x, str) else self._from_ids(x) for x in inputs)

    def _from_ids(self, ids: Any) -> PoolingPrompt:
        """They are taken as they are: with no prompt, and no special tokens added."""
        if (tokens := token_ids(ids)) is None:
            raise InputError(f"it must be text or a list of token ids, not {ids!r:.80}")
        if self._params.prompt or self._config.prompts.get(self._params.prompt_name or ""):
            raise InputError("a prompt can't be put before token ids; give the text instead")
        if len(tokens) > self._limit.tokens:
            ending = self._loaded.tokenizer.frame.single[1]
            ending = ending if tokens[len(tokens) - len(ending) :] == ending else []
            tokens = tokens[: self._limit.room(len(tokens), len(ending))] + ending
        return PoolingPrompt(tokens)

    def _requests(
        self, prompts: Iterable[PoolingPrompt], count: int, adapter: Names, noun: str
    ) -> list[Request]:
        loaded, requests = self._loaded, list[Request]()
        model, fingerprint = loaded.model_config, loaded.engine.backend.fingerprint
        adapters = [*map(loaded.adapters.get, one_each(adapter, range(count), "adapters"))]
        try:
            for prompt, found in zip(prompts, adapters, strict=True):
                is_float = loaded.plan.for_short_texts and is_short(prompt.tokens)
                program = FLOAT_PROGRAM if is_float else 0
                options = RequestOptions(adapter=found, pooling=prompt, program=program)
                requests.append(
                    Request(model, None, prompt.tokens, self._no_reply, options, None, fingerprint)
                )
        except InputError as error:
            error.args = (f"{noun} {len(requests)}: {error}",)
            raise
        return requests

    def _activate(self, kind: str, logits: Vector) -> list[float]:
        x = logits.astype(np.float64)
        match "none" if self._params.use_activation is False else kind:
            case "softmax":
                x = np.exp(x - np.logaddexp.reduce(x))
            case "sigmoid":
                x = np.exp(-np.logaddexp(0, -x))
            case "tanh":
                x = np.tanh(x)
        return [*map(float, x)]


def _shortened(width: int, normalizes: bool, vector: Vector) -> Vector:
    vector = vector[:width]
    return vector / np.float32(max(_dot(vector, vector) ** 0.5, 1e-12)) if normalizes else vector


def _compare(similarity: str, a: Vector, b: Vector) -> float:
    """Distances are negated, so that the higher is always the better."""
    match similarity:
        case "euclidean":
            return -math.sqrt(_dot(a - b, a - b))
        case "manhattan":
            return -float(np.abs(a - b).sum(dtype=np.float64))
    return _dot(a, b)


def _dot(a: Vector, b: Vector) -> float:
    """Not by BLAS, whose order of sums depends on the processor."""
    return float(np.multiply(a, b, dtype=np.float64).sum())


def _listed(inputs: Iterable[Any], job: str) -> list[Any]:
    if not (batch := as_batch(inputs)):
        raise InputError(f"there is nothing to {job}: give a text, or a list of at least one")
    return batch


def _unwrapped(item: Any) -> Any:
    """vLLM's {"prompt": ...} or {"prompt_token_ids": ...}."""
    if isinstance(item, dict) and item and item.keys() <= {"prompt", "prompt_token_ids"}:
        return item.get("prompt_token_ids", item.get("prompt"))
    return item
