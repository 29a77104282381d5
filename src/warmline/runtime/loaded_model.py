"""A loaded model: turns prompts into requests, and waits for them in a thread or an event loop."""

import weakref
from collections.abc import (
    AsyncGenerator,
    Generator,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from warmline.engine.loop import Engine
from warmline.engine.request import Choice, Listener, Request, RequestOptions
from warmline.errors import ContextLengthError, InputError
from warmline.inputs.chat_template import ChatTemplate
from warmline.inputs.grammar import Grammar
from warmline.inputs.images import ImageFile, as_png
from warmline.inputs.tokenizer import MAX_CHARACTERS_PER_TOKEN
from warmline.models.pooling import POOLING_ADVICE
from warmline.outputs import RequestOutput
from warmline.runtime.adapter_registry import AdapterRegistry
from warmline.runtime.host import Host
from warmline.runtime.loader import HiddenStates, ModelPlan
from warmline.runtime.options import Options
from warmline.runtime.prompt_lists import Names, Params, as_batch, for_each, token_ids
from warmline.runtime.startup import load_backend, start_engine
from warmline.sampling_params import SamplingParams
from warmline.storage.transcripts import Transcripts

# Text, token ids, or vLLM's {"prompt": ...} or {"prompt_token_ids": ...}, and its images.
Prompt = str | Sequence[int] | Mapping[str, Any]

# Tokenizing takes hundreds of bytes a token, so it stops this far past the context.
MAX_SURPLUS_TOKENS = 2**16
PIECE_CHARACTERS = 2**15


class LoadedModel:
    def __init__(
        self,
        model: str | Path | ModelPlan,
        options: Options,
        transcripts: Transcripts | None = None,
        keeps: HiddenStates | None = None,
        host: Host | None = None,
    ) -> None:
        """With no `host` to borrow from, it has one of its own."""
        self.plan = model if isinstance(model, ModelPlan) else ModelPlan(model, options, keeps)
        self.tokenizer, self.template = self.plan.tokenizer, self.plan.template
        self.model_config = self.plan.model_config
        with ExitStack() as loading:
            host = host or loading.enter_context(closing(Host(options, transcripts)))
            backend = loading.enter_context(closing(load_backend(self.plan, host)))
            loading.callback(host.disk.flush)  # whose writes read the backend's memory
            engine = start_engine(self.plan, backend, host)
            loading.callback(engine.close)
            parts = loading.pop_all()
        self.sessions = host.sessions
        # Also at exit, when a thread still inside a kernel would crash the interpreter.
        self._close_parts = weakref.finalize(self, parts.close)
        registry = AdapterRegistry(self.plan, engine)
        self._running: tuple[Engine, AdapterRegistry] | None = (engine, registry)

    @property
    def engine(self) -> Engine:
        return self._unless_closed()[0]

    @property
    def adapters(self) -> AdapterRegistry:
        return self._unless_closed()[1]

    def close(self) -> None:
        self._running = None
        self._close_parts()

    def _unless_closed(self) -> tuple[Engine, AdapterRegistry]:
        if self._running is None:
            raise InputError("this model has been closed")
        return self._running

    def template_for(self, adapter: str | None) -> ChatTemplate:
        """An adapter that was saved with a chat template was trained on that one."""
        self.check_generates()
        found = self.adapters.get(adapter)
        return (found and found.template) or self.template

    def with_default_messages(self, messages: list[Any]) -> list[Any]:
        """An Ollama model may come with a system message, and with example turns."""
        ollama = self.plan.files.model.ollama
        return ollama.with_defaults(messages) if ollama else messages

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        self.check_length(text)
        return self.tokenizer.encode(text, add_special_tokens)

    def check_length(self, text: str) -> None:
        """Refuses a text that is too long to be worth tokenizing."""
        context_length = self.model_config.context_length
        if len(text) > MAX_CHARACTERS_PER_TOKEN * context_length or self._has_more_tokens(
            text, context_length + MAX_SURPLUS_TOKENS
        ):
            raise ContextLengthError(
                f"prompt is too long: it has {len(text):,} characters, far more than fit in the "
                f"context of {context_length:,} tokens"
            )

    def _has_more_tokens(self, text: str, most: int) -> bool:
        """Roughly: a long text is counted in pieces, and each cut may add a token or two."""
        starts = range(0, len(text), PIECE_CHARACTERS) if len(text) > most else ()
        encode = self.tokenizer.encode
        counts = (len(encode(text[start : start + PIECE_CHARACTERS], False)) for start in starts)
        return any(total > most for total in accumulate(counts))

    def check_generates(self) -> None:
        if self.plan.pools and self.plan.pooling:
            task = self.plan.pooling.task
            raise InputError(
                f"{self.plan.name} can't generate text or chat: {POOLING_ADVICE[task]}; "
                "for text, name a chat model"
            )

    def checked(self, params: object) -> SamplingParams:
        self.check_generates()
        if not isinstance(params, SamplingParams | None):
            raise InputError(f"sampling_params must be SamplingParams, not {params!r:.80}")
        return (params or SamplingParams()).filled_from(self.model_config.defaults)

    def request(
        self,
        prompt: Prompt,
        params: SamplingParams | None,
        options: RequestOptions,
        grammar: Grammar | None = None,
    ) -> Request:
        """`grammar` stands in for the settings' own `structured_outputs`."""
        params = self.checked(params)
        prompt, images = self._take_images(prompt)
        text, tokens = self._read_prompt(prompt)
        if images:
            options = replace(options, images=self.plan.vision.locate(tokens, images))
        grammar = grammar or Grammar.of(params.structured_outputs)
        fingerprint = self.engine.backend.fingerprint
        model = self.plan.model_config_for(options.adapter)
        return Request(model, text, tokens, params, options, grammar, fingerprint)

    def requests(
        self, prompts: Any, params: Params, adapter: Names, options: RequestOptions
    ) -> list[Request]:
        def make(prompt: Prompt, params: SamplingParams | None, name: str | None) -> Request:
            return self.request(prompt, params, replace(options, adapter=self.adapters.get(name)))

        return for_each(as_batch(prompts), params, adapter, make)

    def run(self, requests: list[Request]) -> Generator[RequestOutput, None, None]:
        """Outputs as they come. A request's failure is raised once the others have finished.

        Leaving early, by Ctrl-C too, cancels what is unfinished.
        """
        events: SimpleQueue[RequestOutput | Exception] = SimpleQueue()
        with _submitted(self.engine, requests, events.put) as tally:
            while tally.unfinished:
                if output := tally.count(events.get()):
                    choices = tally.to_check(output)
                    if not choices or tally.are_valid(choices):
                        yield output

    async def run_async(self, requests: list[Request]) -> AsyncGenerator[RequestOutput, None]:
        import asyncio  # slow to import, and the commands that wait in a thread do without it

        events: asyncio.Queue[RequestOutput | Exception] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def listen(event: RequestOutput | Exception) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(events.put_nowait, event)

        with _submitted(self.engine, requests, listen) as tally:
            while tally.unfinished:
                if output := tally.count(await events.get()):
                    choices = tally.to_check(output)
                    if not choices or await asyncio.to_thread(tally.are_valid, choices):
                        yield output

    def _take_images(self, prompt: Any) -> tuple[Any, list[ImageFile]]:
        """Out of vLLM's `multi_modal_data`. In text, their tokens replace their placeholders."""
        if not isinstance(prompt, Mapping) or "multi_modal_data" not in prompt:
            return prompt, []
        data = (prompt := dict(prompt)).pop("multi_modal_data") or {}
        if not isinstance(data, Mapping) or set(data) - {"image"}:
            raise InputError(f"multi_modal_data takes only an image or a list, not {data!r:.80}")
        given = data.get("image", [])
        if not (given := given if isinstance(given, list | tuple) else [given]):
            return prompt, []
        vision = self.plan.vision
        self.plan.check_images(len(given))
        images = vision.checker.check([*map(as_png, given)])
        if "prompt_token_ids" not in prompt and isinstance(prompt.get("prompt"), str):
            prompt["prompt"] = vision.expand(prompt["prompt"], images)
        return prompt, images

    def _read_prompt(self, prompt: Any) -> tuple[str | None, list[int]]:
        if isinstance(prompt, str):
            return prompt, self.encode(prompt) if prompt else []
        if isinstance(prompt, Mapping) and prompt and set(prompt) <= {"prompt", "prompt_token_ids"}:
            _, tokens = self._read_prompt(prompt.get("prompt_token_ids", prompt.get("prompt")))
            return prompt.get("prompt"), tokens
        if (ids := token_ids(prompt)) is not None:
            return None, ids
        raise InputError(f"a prompt must be text or a list of token ids, not {prompt!r:.80}")


@dataclass
class _Tally:
    requests: dict[str, Request]  # by id
    unfinished: int
    failure: Exception | None = None  # the first

    def count(self, event: RequestOutput | Exception) -> RequestOutput | None:
        if isinstance(event, Exception):
            self.unfinished, self.failure = self.unfinished - 1, self.failure or event
            return None
        self.unfinished -= event.finished
        return event

    def to_check(self, output: RequestOutput) -> list[Choice]:
        choices = self.requests[output.request_id].choices
        return [choices[o.index] for o in output.outputs if choices[o.index].needs_check(o)]

    def are_valid(self, choices: list[Choice]) -> bool:
        """A stream fails at once, since it can't go on with an output left out."""
        try:
            for choice in choices:
                choice.check_answer()
        except InputError as error:
            if choice.request.options.is_streamed:
                raise
            self.failure = self.failure or error
            return False
        return True


@contextmanager
def _submitted(engine: Engine, requests: list[Request], listener: Listener) -> Iterator[_Tally]:
    tally = _Tally({request.id: request for request in requests}, len(requests))
    try:
        engine.submit(requests, listener)
        yield tally
    finally:
        if tally.unfinished:
            engine.abort(requests)
    if tally.failure:
        raise tally.failure
