"""OpenAI's /v1/chat/completions."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import ClassVar, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from warmline.chat.conversation import Chat
from warmline.chat.reply import Delta, Reply
from warmline.chat.turn import Turn
from warmline.errors import InputError
from warmline.inputs.chat_template import content_text, read_content
from warmline.outputs import CompletionOutput
from warmline.runtime.generation_defaults import with_chat_defaults
from warmline.server.conventions import ChatOptions, without_billing_header
from warmline.server.failures import refuse
from warmline.server.openai.fields import (
    DONE,
    Sampled,
    function_call,
    read_tool_choice,
    spoken_text,
    token_logprobs,
    usage_body,
)
from warmline.server.served import MAX_LOGPROBS, Served, TextServer, Usage, prepare
from warmline.server.wire import Body, EventStream, Json, choices_response, off_loop

router = APIRouter()


class ChatMessage(Body):
    unsupported: ClassVar = {"audio": ()}

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Json] = ""
    refusal: str = ""
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Json] = Field(default_factory=list)
    function_call: Json | None = None  # with the role "function", the earlier form of tool calls

    def plain(self) -> Json:
        if self.role not in ("assistant", "function") and "content" not in self.model_fields_set:
            raise InputError(f"a {self.role} message has no content")
        rewritten = {"reasoning", "refusal", "tool_calls", "function_call"}
        message = self.model_dump(exclude_none=True, exclude=rewritten)
        message["role"] = "tool" if self.role == "function" else self.role
        read = read_content if self.role in ("user", "tool", "function") else spoken_text
        message["content"] = read(self.content) or self.refusal
        calls = [*map(_as_function_call, self.tool_calls)]
        if self.function_call:
            calls.append({"type": "function", "function": self.function_call})
        if calls:
            message["tool_calls"] = calls
        return {"reasoning_content": self.reasoning} | message if self.reasoning else message


def _as_function_call(call: Json) -> Json:
    """A custom tool's call, from a conversation begun elsewhere, has one text for arguments."""
    if not isinstance(custom := call.get("custom"), dict):
        return call
    return function_call(call.get("id", ""), custom.get("name"), {"input": custom.get("input")})


class Reasoning(Body):
    """OpenRouter's."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: int | None = None


class ChatFields(ChatOptions):
    """All that shapes the prompt."""

    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[Json] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    reasoning: Reasoning = Reasoning()

    def chat(self) -> Chat:
        if any(tool.get("type", "function") != "function" for tool in self.tools):
            raise refuse("tools", "only function tools can be used")
        return Chat(
            messages=without_billing_header([message.plain() for message in self.messages]),
            tools=self.tools,
            **read_tool_choice(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            **self.chat_options(
                self.reasoning_effort or self.reasoning.effort,
                self.reasoning.enabled,
                self.reasoning.max_tokens,
            ),
        )


class Prediction(Body):
    content: str | list[Json] = ""


class ChatBody(ChatFields, Sampled):
    unsupported: ClassVar = Sampled.unsupported | {
        "modalities": (["text"],),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "echo": (False,),
        **dict.fromkeys(("audio", "web_search_options", "moderation", "chat_template"), ()),
    }

    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    session_id: str | None = None
    sampling_defaults: Literal["api", "chat"] = "api"
    prediction: Prediction | None = None


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatBody, served: TextServer, request: Request) -> Response:
    completion = await prepare(request, partial(_Completion, served, body))
    if body.stream:
        return EventStream(completion.chunks(), DONE)
    return await choices_response(await completion.whole())


class _Completion:
    def __init__(self, served: Served, body: ChatBody) -> None:
        loaded, model, session = served.loaded, served.model, None
        if body.session_id is not None:
            session = replace(
                served.sessions.transcripts.get(body.session_id), model=model.base.name
            )
        if body.top_logprobs and not body.logprobs:
            raise InputError("top_logprobs needs logprobs to be true")
        cap = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        params = body.sampling_params(
            cap,
            logprobs=body.top_logprobs if body.logprobs else None,
            prediction=content_text(body.prediction.content) if body.prediction else None,
        )
        if body.sampling_defaults == "chat":
            params = with_chat_defaults(params, loaded.model_config.defaults)
        chat = replace(body.chat(), adapter=model.adapter)
        self._turn = Turn(loaded, chat, params, is_streamed=body.stream, transcript=session)
        self._served, self._body, self._usage = served, body, Usage()
        request = self._turn.request
        self._head: Json = {
            "id": f"chatcmpl-{request.id}",
            "created": int(time.time()),
            "model": model.name,
        }
        if body.truncation == "auto":
            self._head["dropped_messages"] = request.options.dropped_messages

    async def whole(self) -> Json:
        choices = []
        async with aclosing(self._served.converse(self._turn, self._usage)) as pieces:
            async for output, _ in pieces:
                message = self._turn.replies[output.index].message()
                if "reasoning_content" in message:
                    message["reasoning"] = message["reasoning_content"]
                if "tool_calls" in message and not message["content"]:
                    message["content"] = None
                choice = await off_loop(bool(output.logprobs), self._choice, output)
                choices.append(choice | {"message": message})
        usage = self._final_usage()
        return self._head | {"object": "chat.completion", "choices": choices, "usage": usage}

    async def chunks(self) -> AsyncGenerator[Json, None]:
        head, greeted = self._head | {"object": "chat.completion.chunk"}, set()
        async with aclosing(self._served.converse(self._turn, self._usage)) as pieces:
            async for output, deltas in pieces:
                delta = _delta(self._turn.replies[output.index], deltas)
                if output.index not in greeted:
                    greeted.add(output.index)
                    delta = {"role": "assistant", "content": ""} | delta
                choices = [self._choice(output) | {"delta": delta}]
                yield head | {"choices": choices} | self._body.usage_in_chunk(self._usage)
        if self._body.stream_options.include_usage:
            yield head | {"choices": [], "usage": self._final_usage()}

    def _final_usage(self) -> Json:
        thought = sum(map(self._turn.reasoning_tokens, range(self._body.n)))
        return usage_body(self._usage) | {
            "completion_tokens_details": {"reasoning_tokens": thought}
        }

    def _choice(self, output: CompletionOutput) -> Json:
        reason = output.finish_reason
        if reason == "stop" and self._turn.replies[output.index].calls:
            reason = "tool_calls"
        return {"index": output.index, "logprobs": self._logprobs(output), "finish_reason": reason}

    def _logprobs(self, output: CompletionOutput) -> Json | None:
        if output.logprobs is None:
            return None
        tokenizer = self._served.loaded.tokenizer
        return {"content": token_logprobs(output, tokenizer, self._body.top_logprobs)}


def _delta(reply: Reply, deltas: list[Delta]) -> Json:
    result: Json = {}
    calls: dict[int, Json] = {}
    for part, text, is_first in deltas:
        if part.kind == "call":
            index = reply.calls.index(part)
            call = calls.setdefault(index, {"index": index, "function": {"arguments": ""}})
            call["function"]["arguments"] += text
            if is_first:
                call |= {"id": part.id, "type": "function"}
                call["function"]["name"] = part.name
        else:
            for key in ("content",) if part.kind == "text" else ("reasoning", "reasoning_content"):
                result[key] = result.get(key, "") + text
    return result | {"tool_calls": list(calls.values())} if calls else result
