"""`LLM`, and its counterpart for asyncio."""

import asyncio
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from warmline.chat.conversation import Chat
from warmline.chat.turn import Turn
from warmline.engine.request import Delivery, Request
from warmline.options import Options
from warmline.outputs import RequestOutput
from warmline.progress import track
from warmline.sampling_params import SamplingParams
from warmline.service import Params, Prompt, Service, for_each, in_order
from warmline.session import AsyncSession, Session
from warmline.text.chat_template import Message

Conversation = Sequence[Message]
S = TypeVar("S", Session, AsyncSession)


class _LoadedModel(Generic[S]):
    _session_class: type[S]

    def __init__(self, model: str | Path, **options: Any) -> None:
        """Loads a hub id or a folder. docs/python.md lists the options."""
        self._service = Service(model, Options.from_keywords(options))

    @property
    def precision_plan(self) -> Mapping[str, str]:
        """A read-only map from each module's name in the checkpoint to its dtype."""
        return self._service.blueprint.precision

    def session(self, id: str | None = None, system: str | None = None) -> S:
        """Opens a stored conversation, or creates it. With no id, one is made up."""
        return self._session_class(self._service, self._service.sessions.open(id, system, None).id)

    def sessions(self) -> list[S]:
        """The most recently used first."""
        summaries = self._service.sessions.transcripts.summaries()
        return [self._session_class(self._service, summary.id) for summary in summaries]

    def import_session(self, exported: Mapping[str, Any], id: str | None = None) -> S:
        """Stores what `Session.export` gave, under its own id or another."""
        return self._session_class(self._service, self._service.sessions.restore(exported, id).id)

    def close(self) -> None:
        """Fails unfinished requests, stops the threads and frees the memory."""
        self._service.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _requests(self, prompts: Any, params: Params) -> list[Request]:
        return self._service.requests(prompts, params, Delivery())

    def _chat_requests(self, messages: Any, params: Params, **fields: Any) -> list[Request]:
        def make(conversation: Conversation, params: SamplingParams | None) -> Request:
            chat = Chat(messages=conversation, **{n: v for n, v in fields.items() if v is not None})
            return Turn(self._service, chat, params).request

        return for_each(
            messages if _is_list_of(messages, list, tuple) else [messages], params, make
        )

    def _streamed(self, prompt: Any, params: SamplingParams | None) -> list[Request]:
        if _is_list_of(prompt, Mapping):
            return [Turn(self._service, Chat(messages=prompt), params, is_streamed=True).request]
        return [self._service.request(prompt, params, Delivery(is_streamed=True))]


class LLM(_LoadedModel[Session]):
    """A model and its engine. Calls from several threads share one batch."""

    _session_class = Session

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. Settings are one for all, or one for each."""
        return self._finish(self._requests(prompts, sampling_params), use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        truncate: bool = False,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """As `generate`, for one conversation or a list of them."""
        requests = self._chat_requests(
            messages,
            sampling_params,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            variables=chat_template_kwargs,
            truncate=truncate,
        )
        return self._finish(requests, use_tqdm)

    def stream(
        self, prompt: Prompt | Conversation, sampling_params: SamplingParams | None = None
    ) -> Generator[RequestOutput, None, None]:
        """Outputs that each hold what is new. Closing the generator cancels the request."""
        return self._service.run(self._streamed(prompt, sampling_params))

    def _finish(self, requests: list[Request], use_tqdm: bool) -> list[RequestOutput]:
        with closing(self._service.run(requests)) as outputs:
            is_shown = use_tqdm and len(requests) > 1
            shown = track(outputs, "Generating", len(requests)) if is_shown else outputs
            return in_order(requests, shown)


class AsyncLLM(_LoadedModel[AsyncSession]):
    """As `LLM`. Cancelling a task cancels its requests."""

    _session_class = AsyncSession

    async def generate(
        self, prompts: Prompt | Iterable[Prompt], sampling_params: Params = None
    ) -> list[RequestOutput]:
        return await self._finish(await asyncio.to_thread(self._requests, prompts, sampling_params))

    async def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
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
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            variables=chat_template_kwargs,
            truncate=truncate,
        )
        return await self._finish(requests)

    def stream(
        self, prompt: Prompt | Conversation, sampling_params: SamplingParams | None = None
    ) -> AsyncGenerator[RequestOutput, None]:
        return self._service.run_async(self._streamed(prompt, sampling_params))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    async def _finish(self, requests: list[Request]) -> list[RequestOutput]:
        return in_order(requests, [output async for output in self._service.run_async(requests)])


def _is_list_of(items: object, *kinds: type) -> bool:
    return isinstance(items, list | tuple) and bool(items) and isinstance(items[0], kinds)
