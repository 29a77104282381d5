"""`LLM`, and its counterpart for asyncio."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from warmline.api.session import AsyncSession, Session
from warmline.chat.conversation import Chat
from warmline.chat.turn import Turn
from warmline.engine.request import Request, RequestOptions
from warmline.errors import InputError
from warmline.inputs.chat_template import Message
from warmline.lora.request import LoRARequest
from warmline.outputs import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
)
from warmline.pooling_params import PoolingParams
from warmline.runtime.loaded_model import LoadedModel, Prompt
from warmline.runtime.options import Options
from warmline.runtime.pooling import Pooler
from warmline.runtime.prompt_lists import Names, Params, for_each, gathering, in_order
from warmline.sampling_params import SamplingParams
from warmline.system.progress import track

Conversation = Sequence[Message]
Texts = str | Iterable[str]
LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None
S = TypeVar("S", Session, AsyncSession)


class _BaseLLM(Generic[S]):
    _session_class: type[S]

    def __init__(self, model: str | Path, **options: Any) -> None:
        """Loads a hub id, a folder, a GGUF or an Ollama model. docs/python.md lists the options."""
        self._loaded = LoadedModel(model, Options.from_keywords(options))
        self._models, self._changing = [self._loaded], threading.Lock()

    @property
    def precision_plan(self) -> Mapping[str, str]:
        """A read-only map from each module's name in the checkpoint to its dtype."""
        return self._loaded.plan.whole_precision

    @property
    def adapters(self) -> list[str]:
        return list(self._loaded.adapters.by_name)

    def load_adapter(self, name: str, path: str | Path) -> None:
        """From a PEFT folder or hub id. Requests in flight finish on one that this replaces."""
        with self._changing:
            for loaded in self._models:
                loaded.adapters.load(name, path)

    def unload_adapter(self, name: str) -> None:
        """Requests in flight finish on it."""
        with self._changing:
            for loaded in self._models:
                loaded.adapters.unload(name)

    def session(
        self, id: str | None = None, system: str | None = None, adapter: str | None = None
    ) -> S:
        """Opens a stored conversation, or creates it. With no id, one is made up."""
        self._loaded.adapters.get(adapter)
        transcript = self._loaded.sessions.open(id, system, adapter)
        return self._session_class(self._generator, transcript.id)

    def sessions(self) -> list[S]:
        """The most recently used first."""
        summaries = self._loaded.sessions.transcripts.summaries()
        return [self._session_class(self._generator, summary.id) for summary in summaries]

    def import_session(self, exported: Mapping[str, Any], id: str | None = None) -> S:
        """Stores what `Session.export` gave, under its own id or another."""
        return self._session_class(self._generator, self._loaded.sessions.restore(exported, id).id)

    def close(self) -> None:
        """Fails unfinished requests, stops the threads and frees the memory."""
        for loaded in self._models:
            loaded.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _generator(self) -> LoadedModel:
        """A decoder with pooling files is loaded with no LM head, so text takes a second load."""
        if self._loaded.plan.could_generate:
            with self._changing:
                if len(self._models) == 1:
                    adapters = {n: a.pinned for n, a in self._loaded.adapters.by_name.items()}
                    model, options = self._loaded.plan.portable()
                    options = replace(options.for_generation(), lora_modules=adapters)
                    self._models.append(LoadedModel(model, options))
        return self._models[-1]

    def _requests(self, prompts: Any, params: Params, adapter: Names) -> list[Request]:
        return self._generator.requests(prompts, params, adapter, RequestOptions())

    def _chat_requests(
        self, messages: Any, params: Params, adapter: Names, **fields: Any
    ) -> list[Request]:
        given = {name: value for name, value in fields.items() if value is not None}

        def make(
            messages: Conversation, params: SamplingParams | None, name: str | None
        ) -> Request:
            return Turn(
                self._generator, Chat(messages=messages, adapter=name, **given), params
            ).request

        batch = messages if _is_list_of(messages, list, tuple) else [messages]
        return for_each(batch, params, adapter, make)

    def _streamed(
        self, prompt: Any, params: SamplingParams | None, name: str | None
    ) -> list[Request]:
        if _is_list_of(prompt, Mapping):
            chat = Chat(messages=prompt, adapter=name)
            return [Turn(self._generator, chat, params, is_streamed=True).request]
        delivery = RequestOptions(is_streamed=True, adapter=self._generator.adapters.get(name))
        return [self._generator.request(prompt, params, delivery)]

    def _pooler(self, params: PoolingParams | None, truncate: int | None, names: Names) -> Pooler:
        if truncate is not None and isinstance(params, PoolingParams | None):
            params = replace(params or PoolingParams(), truncate_prompt_tokens=truncate)
        return Pooler(self._loaded, params, names)

    def _names(self, adapter: Names, requests: LoRARequests) -> Names:
        """Translates vLLM's `lora_request`."""

        def name_of(request: object) -> str | None:
            if not isinstance(request, LoRARequest | None):
                raise InputError(f"lora_request must be a LoRARequest, not {request!r:.80}")
            if request and request.lora_path:
                known = self._loaded.adapters.by_name.get(request.lora_name)
                if not known or known.source != str(request.lora_path):
                    self.load_adapter(request.lora_name, request.lora_path)
            return request.lora_name if request else None

        if requests is None:
            return adapter
        if adapter is not None:
            raise InputError("give adapter or lora_request, not both")
        if not isinstance(requests, list | tuple):
            return name_of(requests)
        sources = {(r.lora_name, r.lora_path) for r in requests if isinstance(r, LoRARequest)}
        if len(dict(sources)) < len(sources):
            raise InputError("lora_request gives one lora_name two paths; name them apart")
        return [name_of(request) for request in requests]


class LLM(_BaseLLM[Session]):
    """A model and its engine. Calls from several threads share one batch."""

    _session_class = Session

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        adapter: Names = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. Settings and adapter: one for all, or one each."""
        requests = self._requests(prompts, sampling_params, self._names(adapter, lora_request))
        return _finish(self._generator, requests, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        adapter: Names = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        truncate: bool = False,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
    ) -> list[RequestOutput]:
        """As `generate`, for one conversation or a list of them."""
        requests = self._chat_requests(
            messages,
            sampling_params,
            self._names(adapter, lora_request),
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            variables=chat_template_kwargs,
            truncate=truncate,
        )
        return _finish(self._generator, requests, use_tqdm)

    def stream(
        self,
        prompt: Prompt | Conversation,
        sampling_params: SamplingParams | None = None,
        adapter: str | None = None,
    ) -> Generator[RequestOutput, None, None]:
        """Outputs that each hold what is new. Closing the generator cancels the request."""
        return self._generator.run(self._streamed(prompt, sampling_params, adapter))

    def embed(
        self,
        prompts: Prompt | Iterable[Prompt],
        pooling_params: PoolingParams | None = None,
        adapter: Names = None,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """A vector for each text, in order. One that is too long is refused, unless truncated."""
        names = self._names(adapter, lora_request)
        job = self._pooler(pooling_params, truncate_prompt_tokens, names).embed(prompts)
        _finish(self._loaded, job.requests, use_tqdm, "Embedding")
        return job.outputs()

    def score(
        self,
        queries: Texts,
        documents: Texts,
        pooling_params: PoolingParams | None = None,
        adapter: Names = None,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """Each document's relevance to the one query, or to its own. The higher, the better."""
        names = self._names(adapter, lora_request)
        job = self._pooler(pooling_params, truncate_prompt_tokens, names).score(queries, documents)
        _finish(self._loaded, job.requests, use_tqdm, "Scoring")
        return job.outputs()

    def classify(
        self,
        prompts: Prompt | Iterable[Prompt],
        pooling_params: PoolingParams | None = None,
        adapter: Names = None,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """For each text, the probability of each of the model's labels."""
        names = self._names(adapter, lora_request)
        job = self._pooler(pooling_params, truncate_prompt_tokens, names).classify(prompts)
        _finish(self._loaded, job.requests, use_tqdm, "Classifying")
        return job.outputs()


class AsyncLLM(_BaseLLM[AsyncSession]):
    """As `LLM`. Cancelling a task cancels its requests."""

    _session_class = AsyncSession

    async def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        adapter: Names = None,
    ) -> list[RequestOutput]:
        requests = await asyncio.to_thread(self._requests, prompts, sampling_params, adapter)
        return await _finish_async(self._generator, requests)

    async def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        adapter: Names = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        truncate: bool = False,
    ) -> list[RequestOutput]:
        requests = await asyncio.to_thread(
            self._chat_requests,
            messages,
            sampling_params,
            adapter,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            variables=chat_template_kwargs,
            truncate=truncate,
        )
        return await _finish_async(self._generator, requests)

    async def stream(
        self,
        prompt: Prompt | Conversation,
        sampling_params: SamplingParams | None = None,
        adapter: str | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        requests = await asyncio.to_thread(self._streamed, prompt, sampling_params, adapter)
        async with aclosing(self._generator.run_async(requests)) as outputs:
            async for output in outputs:
                yield output

    async def embed(
        self,
        prompts: Prompt | Iterable[Prompt],
        pooling_params: PoolingParams | None = None,
        adapter: Names = None,
        *,
        truncate_prompt_tokens: int | None = None,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        pooler = self._pooler(pooling_params, truncate_prompt_tokens, adapter)
        job = await asyncio.to_thread(pooler.embed, prompts)
        await _finish_async(self._loaded, job.requests)
        return job.outputs()

    async def score(
        self,
        queries: Texts,
        documents: Texts,
        pooling_params: PoolingParams | None = None,
        adapter: Names = None,
        *,
        truncate_prompt_tokens: int | None = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        pooler = self._pooler(pooling_params, truncate_prompt_tokens, adapter)
        job = await asyncio.to_thread(pooler.score, queries, documents)
        await _finish_async(self._loaded, job.requests)
        return job.outputs()

    async def classify(
        self,
        prompts: Prompt | Iterable[Prompt],
        pooling_params: PoolingParams | None = None,
        adapter: Names = None,
        *,
        truncate_prompt_tokens: int | None = None,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        pooler = self._pooler(pooling_params, truncate_prompt_tokens, adapter)
        job = await asyncio.to_thread(pooler.classify, prompts)
        await _finish_async(self._loaded, job.requests)
        return job.outputs()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)


def _finish(
    loaded: LoadedModel, requests: list[Request], use_tqdm: bool, activity: str = "Generating"
) -> list[RequestOutput]:
    with closing(loaded.run(requests)) as outputs:
        is_shown = use_tqdm and len(requests) > 1
        shown = track(outputs, activity, len(requests)) if is_shown else outputs
        return in_order(requests, shown)


async def _finish_async(loaded: LoadedModel, requests: list[Request]) -> list[RequestOutput]:
    with gathering(requests) as by_id:
        async for output in loaded.run_async(requests):
            by_id[output.request_id] = output
    return list(by_id.values())


def _is_list_of(items: object, *kinds: type) -> bool:
    return isinstance(items, list | tuple) and bool(items) and isinstance(items[0], kinds)
