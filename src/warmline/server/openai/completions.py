"""OpenAI's /v1/completions."""

import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial
from typing import ClassVar, NamedTuple

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt

from warmline.engine.request import RequestOptions
from warmline.errors import InputError
from warmline.inputs.fim import FimFormat
from warmline.outputs import CompletionOutput, Logprob, RequestOutput
from warmline.server.openai.fields import DONE, Sampled, usage_body
from warmline.server.served import MAX_LOGPROBS, MAX_SEQUENCES, Served, TextServer, Usage, prepare
from warmline.server.wire import EventStream, Json, choices_response, off_loop

router = APIRouter()


class CompletionBody(Sampled):
    unsupported: ClassVar = Sampled.unsupported | {
        "prompt_embeds": (),
        "session_id": (),
    }

    prompt: str | list[str] | list[StrictInt] | list[list[StrictInt]]
    suffix: str = ""  # the text after the completion, for fill-in-the-middle
    max_tokens: int | None = 16
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    add_special_tokens: bool = True


@router.post("/v1/completions")
async def create_completion(body: CompletionBody, served: TextServer, request: Request) -> Response:
    completion = await prepare(request, partial(_Completion, served, body))
    if body.stream:
        return EventStream(completion.chunks(), DONE)
    choices = sorted([choice async for choice in completion.choices()], key=lambda c: c["index"])
    return await choices_response(
        completion.head | {"choices": choices, "usage": usage_body(completion.usage)}
    )


class _Echo(NamedTuple):
    text: str
    logprobs: Json
    characters: int


class _Completion:
    def __init__(self, served: Served, body: CompletionBody) -> None:
        model, loaded = served.model, served.loaded
        is_one = isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
        prompts: list[object] = [body.prompt] if is_one else list(body.prompt)
        if len(prompts) * body.n > MAX_SEQUENCES:
            raise InputError(f"prompts times n must be at most {MAX_SEQUENCES}")
        stop_tokens = body.stop_token_ids or []
        if body.suffix:
            if not all(isinstance(prompt, str) for prompt in prompts):
                raise InputError("with a suffix, the prompt must be text")
            fim = FimFormat(loaded.tokenizer, loaded.check_length)
            prompts = [fim.prompt(str(prefix), body.suffix) for prefix in prompts]
            stop_tokens = stop_tokens + fim.stop_tokens
        elif not body.add_special_tokens:
            prompts = [loaded.encode(p, False) if isinstance(p, str) else p for p in prompts]
        params = body.sampling_params(
            body.max_tokens,
            stop_token_ids=stop_tokens,
            logprobs=body.logprobs,
            prompt_logprobs=body.logprobs if body.echo else None,
        )
        delivery = RequestOptions(is_streamed=body.stream, cache_salt=body.cache_salt)
        self._requests = loaded.requests(prompts, params, model.adapter, delivery)
        self._served, self._body, self._tokenizer = served, body, loaded.tokenizer
        self._first_outputs: dict[str, RequestOutput] = {}  # which have the prompt's scores
        self._echoes: dict[str, _Echo] = {}
        self._offsets: dict[int, int] = {}  # characters so far, by choice
        self.usage = Usage()
        self.head = {
            "id": f"cmpl-{self._requests[0].id}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model.name,
        }

    async def choices(self) -> AsyncGenerator[Json, None]:
        first_index = {request.id: i * self._body.n for i, request in enumerate(self._requests)}
        async with aclosing(self._served.run(self._requests, self.usage)) as outputs:
            async for output in outputs:
                first = self._first_outputs.setdefault(output.request_id, output)
                for piece in output.outputs:
                    index = first_index[output.request_id] + piece.index
                    is_whole = not self._body.stream or index not in self._offsets
                    is_large = is_whole and piece.logprobs is not None
                    yield await off_loop(is_large, self._choice, index, first, piece)

    async def chunks(self) -> AsyncGenerator[Json, None]:
        async with aclosing(self.choices()) as choices:
            async for choice in choices:
                yield self.head | {"choices": [choice]} | self._body.usage_in_chunk(self.usage)
        if self._body.stream_options.include_usage:
            yield self.head | {"choices": [], "usage": usage_body(self.usage)}

    def _choice(self, index: int, first: RequestOutput, piece: CompletionOutput) -> Json:
        echo = _Echo("", {}, 0)
        if self._body.echo and index not in self._offsets:
            echo = self._echo(first)
        offset, logprobs = self._offsets.setdefault(index, echo.characters), None
        if piece.logprobs is not None:
            own, self._offsets[index] = self._logprobs(offset, piece.token_ids, piece.logprobs)
            logprobs = {name: echo.logprobs.get(name, []) + column for name, column in own.items()}
        return {
            "index": index,
            "text": echo.text + piece.text,
            "logprobs": logprobs,
            "finish_reason": piece.finish_reason,
        }

    def _echo(self, first: RequestOutput) -> _Echo:
        """Made once for all `n` choices of a prompt."""
        if first.request_id not in self._echoes:
            tokens, rows = first.prompt_token_ids, first.prompt_logprobs
            scores = self._logprobs(0, tokens, rows) if rows else ({}, 0)
            text = first.prompt or self._tokenizer.decode(tokens)
            self._echoes[first.request_id] = _Echo(text, *scores)
        return self._echoes[first.request_id]

    def _logprobs(
        self, offset: int, tokens: list[int], rows: Sequence[dict[int, Logprob] | None]
    ) -> tuple[Json, int]:
        """With the offset in characters at which the tokens end."""
        offsets = []
        for token in tokens:
            offsets.append(offset)
            # A character counts where its first byte is.
            offset += sum(byte >> 6 != 2 for byte in self._tokenizer.token_bytes(token))
        return {
            "tokens": [*map(self._name, tokens)],
            "token_logprobs": [
                r and r[token].logprob for token, r in zip(tokens, rows, strict=True)
            ],
            "top_logprobs": [
                r and {self._name(id): e.logprob for id, e in r.items()} for r in rows
            ],
            "text_offset": offsets,
        }, offset

    def _name(self, token: int) -> str:
        """Different for each token, since names are keys."""
        spelled = self._tokenizer.token_bytes(token)
        try:
            return spelled.decode() or f"token_id:{token}"
        except UnicodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)
