"""`LLM`, and its counterpart for asyncio."""

import asyncio
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from warmline.engine.request import Request
from warmline.options import Options
from warmline.outputs import RequestOutput
from warmline.progress import track
from warmline.sampling_params import SamplingParams
from warmline.service import Params, Prompt, Service, in_order
from warmline.text.chat_template import Message

Conversation = Sequence[Message]


class _LoadedModel:
    def __init__(self, model: str | Path, **options: Any) -> None:
        """Loads a hub id or a folder. docs/python.md lists the options."""
        self._service = Service(model, Options.from_keywords(options))

    @property
    def precision_plan(self) -> Mapping[str, str]:
        """A read-only map from each module's name in the checkpoint to its dtype."""
        return self._service.blueprint.precision

    def close(self) -> None:
        """Fails unfinished requests, stops the threads and frees the memory."""
        self._service.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _chat_prompts(self, messages: Any, **template_options: Any) -> list[Prompt]:
        conversations = messages if _is_list_of(messages, list, tuple) else [messages]
        return [self._service.chat_prompt(each, **template_options) for each in conversations]

    def _streamed(self, prompt: Any, params: SamplingParams | None) -> list[Request]:
        if _is_list_of(prompt, Mapping):
            prompt = self._service.chat_prompt(prompt)
        return [self._service.request(prompt, params, is_streamed=True)]


class LLM(_LoadedModel):
    """A model and its engine. Calls from several threads share one batch."""

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. Settings are one for all, or one for each."""
        requests = self._service.requests(prompts, sampling_params)
        outputs = self._service.run(requests)
        try:
            is_shown = use_tqdm and len(requests) > 1
            shown = track(outputs, "Generating", len(requests)) if is_shown else outputs
            return in_order(requests, shown)
        finally:
            outputs.close()

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """As `generate`, for one conversation or a list of them."""
        prompts = self._chat_prompts(
            messages,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            variables=chat_template_kwargs,
        )
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm)

    def stream(
        self, prompt: Prompt | Conversation, sampling_params: SamplingParams | None = None
    ) -> Generator[RequestOutput, None, None]:
        """Outputs that each hold what is new. Closing the generator cancels the request."""
        return self._service.run(self._streamed(prompt, sampling_params))


class AsyncLLM(_LoadedModel):
    """As `LLM`. Cancelling a task cancels its requests."""

    async def generate(
        self, prompts: Prompt | Iterable[Prompt], sampling_params: Params = None
    ) -> list[RequestOutput]:
        requests = await asyncio.to_thread(self._service.requests, prompts, sampling_params)
        return in_order(requests, [output async for output in self._service.run_async(requests)])

    async def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        prompts = await asyncio.to_thread(
            self._chat_prompts,
            messages,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            variables=chat_template_kwargs,
        )
        return await self.generate(prompts, sampling_params)

    def stream(
        self, prompt: Prompt | Conversation, sampling_params: SamplingParams | None = None
    ) -> AsyncGenerator[RequestOutput, None]:
        return self._service.run_async(self._streamed(prompt, sampling_params))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)


def _is_list_of(items: object, *kinds: type) -> bool:
    return isinstance(items, list | tuple) and bool(items) and isinstance(items[0], kinds)
