"""Reads the bodies of Ollama's /api/chat and /api/generate."""

import base64
import binascii
from collections import deque
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, StrictInt

from warmline.chat.conversation import Chat
from warmline.errors import InputError
from warmline.sampling_params import SamplingParams
from warmline.server.conventions import ChatOptions, SamplingFields
from warmline.server.failures import refuse
from warmline.server.openai.fields import function_call
from warmline.server.served import MAX_LOGPROBS
from warmline.server.wire import Body, Json

_IMAGE_SIGNATURES = {b"\xff\xd8": "jpeg", b"GIF8": "gif", b"RIFF": "webp", b"BM": "bmp"}


class ModelOptions(SamplingFields):
    """Those that size Ollama's own runner, such as `num_gpu`, pass without effect."""

    unsupported: ClassVar = {"mirostat": (0,), "typical_p": (0, 1), "tfs_z": (0, 1)}

    num_predict: int | None = None
    num_ctx: int = Field(default=0, ge=-1)  # 0 and -1 are the model's own
    stop: str | list[str] | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0


class Function(Body):
    name: str
    arguments: Json | str = Field(default_factory=dict)


class ToolCall(Body):
    id: str = ""
    function: Function


class Message(Body):
    role: Annotated[
        Literal["system", "user", "assistant", "tool"],
        BeforeValidator(lambda role: str(role).lower()),
    ]
    content: str = ""
    thinking: str = ""
    images: list[str] = Field(default_factory=list)
    tool_calls: list[ToolCall] = Field(default_factory=list)
    tool_name: str = ""
    tool_call_id: str = ""


class GenerationBody(Body):
    model: str | None = None
    stream: bool = True
    format: Literal["", "json"] | Json = ""
    options: ModelOptions = ModelOptions()
    think: bool | str | None = None
    truncate: bool | None = None
    keep_alive: float | str | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    @property
    def num_ctx(self) -> int | None:
        return self.options.num_ctx if self.options.num_ctx > 0 else None

    def sampling_params(self, **more: Any) -> SamplingParams:
        options = self.options
        if self.format:
            kind = {"json_object": True} if self.format == "json" else {"json": self.format}
            options = options.model_copy(update={"structured_outputs": kind})
        return options.settings(
            options.num_predict or None,
            None,
            stop=options.stop or None,
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            logprobs=self.top_logprobs if self.logprobs else None,
            **more,
        )

    def chat(self, messages: Sequence[Message], tools: Sequence[Json], adapter: str | None) -> Chat:
        """A caller who sets `num_ctx` expects the oldest turns to make way."""
        effort = self.think if isinstance(self.think, str) else None
        thinks = self.think if isinstance(self.think, bool) else None
        truncate = bool(self.num_ctx) if self.truncate is None else self.truncate
        # As in Ollama, a last message of the assistant's is the start of the reply.
        is_continued = messages[-1].role == "assistant" and not messages[-1].tool_calls
        options: Json = ChatOptions().chat_options(effort, thinks) | {"truncate": truncate}
        return Chat(
            messages=_in_openais_shape(messages),
            tools=[{"type": "function"} | tool for tool in tools],
            adapter=adapter,
            continue_final_message=is_continued,
            context_length=self.num_ctx,
            **options,
        )


class ChatBody(GenerationBody):
    messages: list[Message] = Field(default_factory=list)
    tools: list[Json] = Field(default_factory=list)


class GenerateBody(GenerationBody):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    images: list[str] = Field(default_factory=list)
    context: list[StrictInt] = Field(default_factory=list)  # an earlier reply's, to go on from
    raw: bool = False

    def messages(self) -> list[Message]:
        system = [Message(role="system", content=self.system)] if self.system else []
        return [*system, Message(role="user", content=self.prompt, images=self.images)]

    def check(self) -> None:
        if self.template:
            raise refuse("template", "send the whole prompt with raw, or set --chat-template")
        if self.raw and (self.system or self.context):
            raise InputError("a raw prompt takes no system or context")
        if self.images and (self.raw or self.suffix or self.context):
            raise refuse("images", "with raw, suffix or context; use /api/chat")


def _in_openais_shape(messages: Sequence[Message]) -> list[Json]:
    """Ollama's calls need no ids. A result answers the oldest open call of its name."""
    converted, unanswered, calls_so_far = [], deque[tuple[str, str]](), 0
    for message in messages:
        plain: Json = {"role": message.role, "content": message.content}
        if message.images:
            text = [{"type": "text", "text": message.content}] if message.content else []
            plain["content"] = [*map(_image_part, message.images), *text]
        if message.thinking:
            plain["reasoning_content"] = message.thinking
        if message.tool_calls:
            plain["tool_calls"] = [
                function_call(
                    call.id or f"call{number:05}", call.function.name, call.function.arguments
                )
                for number, call in enumerate(message.tool_calls, calls_so_far)
            ]
            calls_so_far += len(message.tool_calls)
            unanswered = deque((c["id"], c["function"]["name"]) for c in plain["tool_calls"])
        if message.role == "tool" and unanswered:
            named = (
                c for c in unanswered if c[0] == message.tool_call_id or c[1] == message.tool_name
            )
            unanswered.remove(call := next(named, unanswered[0]))
            plain |= {"tool_call_id": call[0], "name": call[1]}
        converted.append(plain)
    return converted


def _image_part(encoded: str) -> Json:
    if not encoded.startswith("data:"):
        try:
            start = base64.b64decode(encoded[:16], validate=True)
        except (binascii.Error, ValueError) as error:
            raise InputError(f"an image must be given in base64: {error}") from error
        kinds = (kind for sign, kind in _IMAGE_SIGNATURES.items() if start.startswith(sign))
        encoded = f"data:image/{next(kinds, 'png')};base64,{encoded}"
    return {"type": "image_url", "image_url": {"url": encoded}}
