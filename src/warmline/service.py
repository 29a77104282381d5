"""A loaded model: turns prompts into requests, and waits for them in a thread or an event loop."""

import asyncio
import operator
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np

from warmline.engine.loop import Engine
from warmline.engine.request import Request
from warmline.errors import ContextLengthError, InputError
from warmline.loading import Blueprint
from warmline.options import Options
from warmline.outputs import RequestOutput
from warmline.sampling_params import SamplingParams
from warmline.text.chat_template import Message

# Text, token ids, or vLLM's {"prompt": ...} or {"prompt_token_ids": ...}.
Prompt = str | Sequence[int] | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams | None] | None

# No real text has tokens this long on average, so longer text is refused without tokenizing it.
MAX_CHARACTERS_A_TOKEN = 128


class Service:
    def __init__(self, model: str | Path, options: Options) -> None:
        self.blueprint = Blueprint(model, options)
        self._engine: Engine | None = self.blueprint.start()
        # Also at exit, when a thread still inside a kernel would crash the interpreter.
        self._close_engine = weakref.finalize(self, self._engine.close)

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise InputError("this model has been closed")
        return self._engine

    def close(self) -> None:
        self._engine = None
        self._close_engine()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        context_length = self.blueprint.facts.context_length
        if len(text) > MAX_CHARACTERS_A_TOKEN * context_length:
            raise ContextLengthError(
                f"the prompt has {len(text):,} characters, far more than fit in the context of "
                f"{context_length:,} tokens"
            )
        return self.blueprint.tokenizer.encode(text, add_special_tokens)

    def chat_prompt(self, messages: Sequence[Message], **template_options: Any) -> Prompt:
        text = self.blueprint.template.render(messages, **template_options)
        # The template writes any special tokens itself.
        return {"prompt": text, "prompt_token_ids": self.encode(text, add_special_tokens=False)}

    def request(self, prompt: Prompt, params: SamplingParams | None, is_streamed: bool) -> Request:
        if not isinstance(params, SamplingParams | None):
            raise InputError(f"sampling_params must be SamplingParams, not {params!r:.80}")
        text, tokens = self._read_prompt(prompt)
        return Request(
            self.blueprint.facts,
            text,
            tokens,
            params or SamplingParams(),
            root_key=self.engine.backend.fingerprint,
            is_streamed=is_streamed,
        )

    def requests(self, prompts: Prompt | Iterable[Prompt], params: Params) -> list[Request]:
        """Checks them all, so that a bad one is refused before any has run."""
        batch = _as_batch(prompts)
        each: Sequence[Any] = params if isinstance(params, list | tuple) else [params] * len(batch)
        if len(each) != len(batch):
            raise InputError(f"there are {len(batch)} prompts but {len(each)} sampling_params")
        requests = []
        for index, (prompt, its_params) in enumerate(zip(batch, each, strict=True)):
            try:
                requests.append(self.request(prompt, its_params, is_streamed=False))
            except InputError as error:
                if len(batch) > 1:
                    error.args = (f"prompt {index}: {error}",)
                raise
        return requests

    def run(self, requests: list[Request]) -> Generator[RequestOutput, None, None]:
        """Outputs as they come. Leaving early, by Ctrl-C too, cancels what is unfinished."""
        engine, unfinished = self.engine, len(requests)
        events: SimpleQueue[RequestOutput | Exception] = SimpleQueue()
        try:
            engine.submit(requests, events.put)
            while unfinished:
                event = events.get()
                if isinstance(event, Exception):
                    raise event
                unfinished -= event.finished
                yield event
        finally:
            if unfinished:
                engine.abort(requests)

    async def run_async(self, requests: list[Request]) -> AsyncGenerator[RequestOutput, None]:
        engine, unfinished = self.engine, len(requests)
        events: asyncio.Queue[RequestOutput | Exception] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def listen(event: RequestOutput | Exception) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(events.put_nowait, event)

        try:
            engine.submit(requests, listen)
            while unfinished:
                event = await events.get()
                if isinstance(event, Exception):
                    raise event
                unfinished -= event.finished
                yield event
        finally:
            if unfinished:
                engine.abort(requests)

    def _read_prompt(self, prompt: Any) -> tuple[str | None, list[int]]:
        if isinstance(prompt, str):
            return prompt, self.encode(prompt) if prompt else []
        if isinstance(prompt, Mapping) and prompt and set(prompt) <= {"prompt", "prompt_token_ids"}:
            _, tokens = self._read_prompt(prompt.get("prompt_token_ids", prompt.get("prompt")))
            return prompt.get("prompt"), tokens
        if not isinstance(prompt, bytes | Mapping):
            with suppress(TypeError):
                return None, [*map(operator.index, prompt)]
        raise InputError(f"a prompt must be text or a list of token ids, not {prompt!r:.80}")


def _as_batch(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    batch = prompts.tolist() if isinstance(prompts, np.ndarray) else list(prompts)
    return [batch] if batch and isinstance(batch[0], Integral) else batch


def in_order(requests: list[Request], outputs: Iterable[RequestOutput]) -> list[RequestOutput]:
    by_id = {output.request_id: output for output in outputs}
    return [by_id[request.id] for request in requests]
