"""Reads a request to OpenAI's /v1/responses into a conversation."""

import logging
import uuid
from dataclasses import replace
from typing import ClassVar

from pydantic import Field

from warmline.chat.conversation import Chat
from warmline.errors import ConflictError, InputError
from warmline.sampling_params import SamplingParams
from warmline.server.conventions import (
    ChatOptions,
    OutputFormat,
    SamplingFields,
    without_billing_header,
)
from warmline.server.failures import refuse
from warmline.server.openai.fields import qualified, read_tool_choice
from warmline.server.openai.response_items import Item, messages_of, stored_item
from warmline.server.served import Served
from warmline.server.wire import Body, Json
from warmline.storage.sessions import storable
from warmline.storage.transcripts import Transcript, Transcripts

logger = logging.getLogger("warmline")


class Tool(Body):
    type: str
    name: str = ""
    description: str = ""
    parameters: Json | None = None
    strict: bool = False
    tools: list["Tool"] = Field(default_factory=list)  # of a namespace

    def function(self, name: str) -> Json:
        described = self.model_dump(include={"description", "parameters"}, exclude_unset=True)
        return {"name": name, **described, **({"strict": True} if self.strict else {})}


# By the name that the model sees: each function's namespace, and the function.
Functions = dict[str, tuple[str | None, Tool]]


class ReasoningOptions(Body):
    unsupported: ClassVar = {"context": ("auto",), "mode": ("standard",)}

    effort: str | None = None


class CacheOptions(Body):
    unsupported: ClassVar = {"prewarm": (False,)}


class TextOptions(Body):
    format: OutputFormat = OutputFormat.model_validate({"type": "text"})


class ContextBody(ChatOptions):
    """All that shapes the prompt."""

    unsupported: ClassVar = {
        "top_logprobs": (0,),
        "context_management": ([],),
        **dict.fromkeys(("conversation", "prompt", "moderation", "session_id"), ()),
    }

    model: str | None = None
    input: str | list[Item] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[Tool] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    prompt_cache_options: CacheOptions = CacheOptions()

    def functions(self) -> Functions:
        functions = {}
        for outer in self.tools:
            namespace = outer.name if outer.type == "namespace" else None
            for tool in outer.tools if outer.type == "namespace" else [outer]:
                if tool.type != "function":
                    # Clients send hosted tools with every request, so refusing would lock them out.
                    logger.warning(
                        "skipped a tool of type %.40r: only functions run here", tool.type
                    )
                elif not tool.name:
                    raise InputError("a function tool needs a name")
                else:
                    functions[qualified(namespace, tool.name)] = (namespace, tool)
        return functions

    def chat(self, functions: Functions, transcripts: Transcripts) -> Chat:
        if isinstance(self.tool_choice, dict) and self.tool_choice.get("type") not in (
            "function",
            "allowed_tools",
        ):
            raise refuse("tool_choice", "only a function can be chosen")
        return Chat(
            messages=without_billing_header(messages_of(self._items(transcripts))),
            tools=[
                {"type": "function", "function": tool.function(name)}
                for name, (_, tool) in functions.items()
            ],
            **read_tool_choice(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            **self.chat_options(self.reasoning.effort),
        )

    def _items(self, transcripts: Transcripts) -> list[Item]:
        if isinstance(self.input, str):
            return [Item(role="user", content=self.input)]
        if not (self.input or self.instructions or self.previous_response_id):
            raise InputError("give input, instructions or previous_response_id")
        # With repeats, a small body could stand for a huge prompt.
        referred = [item.id for item in self.input if item.is_reference]
        if len(set(referred)) < len(referred):
            raise InputError("input refers to the same item twice")
        return [
            stored_item(transcripts, item.id) if item.is_reference else item for item in self.input
        ]


class ResponseBody(ContextBody, SamplingFields):
    include: list[str] = Field(default_factory=list)
    store: bool = True
    stream: bool = False
    background: bool = False
    text: TextOptions = TextOptions()
    metadata: Json = Field(default_factory=dict)
    max_output_tokens: int | None = None

    def sampling_params(self) -> SamplingParams:
        if "message.output_text.logprobs" in self.include:
            raise refuse("include", "log probabilities come from /v1/chat/completions")
        return self.settings(self.max_output_tokens, self.text.format)


class Context:
    """A request's conversation, with what it refers to fetched from the store."""

    def __init__(self, served: Served, body: ContextBody) -> None:
        transcripts = served.sessions.transcripts
        self.model, self.functions = served.model, body.functions()
        self.chat = replace(body.chat(self.functions, transcripts), adapter=self.model.adapter)
        system = [{"role": "system", "content": body.instructions}] if body.instructions else []
        self.instructions = without_billing_header(system)  # which are not stored
        # The new response's, which starts as a copy of its parent's.
        self.transcript = Transcript(f"resp_{uuid.uuid4().hex}", "response", user=transcripts.user)
        if body.previous_response_id is not None:
            parent = transcripts.get(body.previous_response_id, "response")
            if served.background.response_of(parent)["status"] == "in_progress":
                raise ConflictError(f"the response {parent.id!r} is still in progress")
            self.transcript = replace(parent, id=self.transcript.id, revision=None)

    @property
    def messages(self) -> list[Json]:
        """Those of earlier responses, then the new ones."""
        return [*self.transcript.messages, *storable(self.chat.messages)]
