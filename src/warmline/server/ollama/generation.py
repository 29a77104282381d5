"""Ollama's /api/chat and /api/generate."""

import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import UTC, datetime
from functools import partial

from fastapi import APIRouter, Request, Response

from warmline.chat.prompt import prompt_tokens
from warmline.chat.reply import Delta
from warmline.chat.turn import Turn
from warmline.engine.request import RequestOptions
from warmline.errors import ContextLengthError
from warmline.inputs.fim import FimFormat
from warmline.outputs import CompletionOutput
from warmline.runtime.option_values import parse_duration
from warmline.server.ollama.fields import ChatBody, GenerateBody, GenerationBody
from warmline.server.openai.fields import token_logprobs
from warmline.server.served import Caller, Calling, Served, Usage, prepare
from warmline.server.wire import Json, JsonLines, json_response

router = APIRouter(prefix="/api")


@router.post("/chat")
async def chat(body: ChatBody, caller: Calling, request: Request) -> Response:
    if not body.messages:
        empty = {"message": {"role": "assistant", "content": ""}}
        return json_response(empty | await _load_or_unload(caller, body))
    return await _answer(caller, body, request)


@router.post("/generate")
async def generate(body: GenerateBody, caller: Calling, request: Request) -> Response:
    if not (body.prompt or body.suffix or body.images):
        return json_response({"response": ""} | await _load_or_unload(caller, body))
    body.check()
    return await _answer(caller, body, request)


async def _answer(caller: Caller, body: ChatBody | GenerateBody, request: Request) -> Response:
    served = await caller.lease(body.model, body.keep_alive, wants_vectors=False)
    generation = await prepare(request, partial(_Generation, served, body))
    if body.stream:
        return JsonLines(generation.chunks())
    (whole,) = [chunk async for chunk in generation.chunks()]
    return json_response(whole)


async def _load_or_unload(caller: Caller, body: GenerationBody) -> Json:
    """What a request with nothing to answer means."""
    if body.keep_alive is None or parse_duration("keep_alive", body.keep_alive):
        name, reason = (await caller.lease(body.model, body.keep_alive)).model.name, "load"
    else:
        caller.user.require_admin("unload a model")
        choice = await caller.service.catalog.find(body.model)
        caller.service.pool.expire(choice.base)
        name, reason = choice.name, "unload"
    return _head(name) | {"done": True, "done_reason": reason}


class _Generation:
    def __init__(self, served: Served, body: ChatBody | GenerateBody) -> None:
        self._served, self._body, self._usage = served, body, Usage()
        self._turn: Turn | None = None
        self._calls, self._generated = 0, list[int]()
        loaded, adapter = served.loaded, served.model.adapter
        if isinstance(body, GenerateBody) and (plain := self._plain_prompt(body)):
            params = body.sampling_params(stop_token_ids=plain[1])
            options = RequestOptions(is_streamed=body.stream)
            (self._request,) = loaded.requests([plain[0]], params, adapter, options)
        else:
            messages = body.messages if isinstance(body, ChatBody) else body.messages()
            chat = body.chat(messages, body.tools if isinstance(body, ChatBody) else (), adapter)
            self._turn = Turn(loaded, chat, body.sampling_params(), is_streamed=body.stream)
            self._request = self._turn.request
        length = len(self._request.prompt_tokens)
        if body.truncate is False and body.num_ctx and length >= body.num_ctx:
            raise ContextLengthError(
                f"prompt is too long: {length} tokens > {body.num_ctx - 1} maximum; raise num_ctx"
            )

    def _plain_prompt(self, body: GenerateBody) -> tuple[list[int], list[int]] | None:
        """Its tokens and its stop tokens, unless it is a turn of a chat."""
        loaded = self._served.loaded
        if body.suffix:
            fim = FimFormat(loaded.tokenizer, loaded.check_length)
            return fim.prompt(body.prompt, body.suffix), fim.stop_tokens
        has_template = loaded.template_for(self._served.model.adapter).sources
        if body.raw or not (has_template or body.images):
            text = "\n\n".join(filter(None, (body.system, body.prompt)))
            return body.context + loaded.encode(text, add_special_tokens=not body.context), []
        if body.context:
            turn = prompt_tokens(loaded, body.chat(body.messages(), (), self._served.model.adapter))
            has_bos = turn[:1] == loaded.tokenizer.encode("")[:1] == [loaded.tokenizer.bos_id]
            return body.context + turn[has_bos:], []
        return None

    async def chunks(self) -> AsyncGenerator[Json, None]:
        """In a stream, the last has only the counts and times. Otherwise there is one."""
        async with aclosing(self._pieces()) as pieces:
            async for output, news in pieces:
                self._generated += output.token_ids
                chunk = self._chunk(news) | self._logprobs(output)
                if not self._body.stream:
                    yield chunk | self._ending(output)
                    continue
                if any(news.values()) or output.logprobs:
                    yield chunk
                if output.finish_reason:
                    yield self._chunk({}) | self._ending(output)

    async def _pieces(self) -> AsyncGenerator[tuple[CompletionOutput, Json], None]:
        if self._turn:
            async with aclosing(self._served.converse(self._turn, self._usage)) as pieces:
                async for piece, deltas in pieces:
                    yield piece, self._news(deltas)
        else:
            async with aclosing(self._served.run([self._request], self._usage)) as outputs:
                async for output in outputs:
                    yield output.outputs[0], {"content": output.outputs[0].text}

    def _news(self, deltas: list[Delta]) -> Json:
        news: Json = {"content": "", "thinking": "", "tool_calls": []}
        for part, text, _ in deltas:
            if part.kind != "call":
                news["content" if part.kind == "text" else "thinking"] += text
            elif part.is_cut:  # its arguments are no object, which this API's clients require
                news["content"] += f'{{"name": {json.dumps(part.name)}, "arguments": {text}'
            else:
                function = {"index": self._calls, "name": part.name, "arguments": json.loads(text)}
                news["tool_calls"].append({"id": part.id, "function": function})
                self._calls += 1
        return news

    def _chunk(self, news: Json) -> Json:
        message = {"content": ""} | {name: value for name, value in news.items() if value}
        head = _head(self._served.model.name) | {"done": False}
        if isinstance(self._body, ChatBody):
            return head | {"message": {"role": "assistant"} | message}
        return head | {"response": message.pop("content")} | message

    def _logprobs(self, output: CompletionOutput) -> Json:
        if not output.logprobs:
            return {}
        tokenizer = self._served.loaded.tokenizer
        return {"logprobs": token_logprobs(output, tokenizer, self._body.top_logprobs)}

    def _ending(self, output: CompletionOutput) -> Json:
        request, record, now = self._request, self._served.record, time.monotonic()
        first_token = request.metrics.first_token_time or now
        seconds = {
            "total_duration": now - record.started,
            "load_duration": record.load_seconds or 0,
            "prompt_eval_duration": first_token - (request.metrics.first_scheduled_time or now),
            "eval_duration": now - first_token,
        }
        ending: Json = {
            "done": True,
            "done_reason": output.finish_reason,
            "prompt_eval_count": self._usage.prompt_tokens,
            "prompt_eval_cached_count": self._usage.cached_tokens,
            "eval_count": self._usage.completion_tokens,
            # Clients divide by these.
            **{name: max(1, int(value * 1e9)) for name, value in seconds.items()},
        }
        if request.options.dropped_messages:
            ending["dropped_messages"] = request.options.dropped_messages
        if isinstance(self._body, GenerateBody) and not (self._body.raw or self._body.images):
            ending["context"] = request.prompt_tokens + self._generated
        return ending


def _head(model: str) -> Json:
    return {"model": model, "created_at": datetime.now(UTC).isoformat().replace("+00:00", "Z")}
