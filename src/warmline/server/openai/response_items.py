"""The Responses API's items, and the chat messages that they stand for."""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from warmline.errors import InputError, NotFoundError
from warmline.inputs.chat_template import content_text, read_content
from warmline.server.openai.fields import function_call, qualified, spoken_text
from warmline.server.wire import Body, Json
from warmline.storage.transcripts import Transcript, Transcripts

# Starts a compaction item's `encrypted_content`, which is encoded and not secret.
COMPACTION_PREFIX = "warmline:"

Role = Literal["system", "developer", "user", "assistant"]


class Item(Body):
    type: Literal[
        "message", "reasoning", "function_call", "function_call_output", "compaction",
        "custom_tool_call", "custom_tool_call_output", "item_reference",
    ] | None = None  # fmt: skip
    id: str = ""
    role: Role | None = None
    content: str | list[Json] = ""
    summary: list[Json] = Field(default_factory=list)
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: str = ""
    input: str = ""  # of a custom tool
    output: str | list[Json] = ""
    encrypted_content: str = ""

    @property
    def is_reference(self) -> bool:
        """Both a message and a reference may leave out their type."""
        return self.type == "item_reference" or bool(self.id and not (self.type or self.role))


class _CompactedMessage(BaseModel):
    role: Role
    content: str


_COMPACTED = TypeAdapter(Annotated[list[_CompactedMessage], Field(fail_fast=True)])


def messages_of(items: list[Item]) -> list[Json]:
    """An assistant's reasoning, text and calls are separate items, but one message."""
    messages: list[dict[str, Any]] = []

    def assistant() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        if item.type in ("function_call_output", "custom_tool_call_output"):
            output = read_content(item.output)
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
        elif item.type in ("function_call", "custom_tool_call"):
            is_custom = item.type == "custom_tool_call"
            arguments = json.dumps({"input": item.input}) if is_custom else item.arguments
            call = function_call(item.call_id, qualified(item.namespace, item.name), arguments)
            assistant().setdefault("tool_calls", []).append(call)
        elif item.type == "reasoning":
            thought = content_text(item.content or item.summary)
            assistant()["reasoning_content"] = assistant().get("reasoning_content", "") + thought
        elif item.type == "compaction":
            messages += _compacted_messages(item)
        elif item.role == "assistant":
            assistant()["content"] += spoken_text(item.content)
        elif item.role:
            read = read_content if item.role == "user" else content_text
            messages.append({"role": item.role, "content": read(item.content)})
        else:
            raise InputError("a message in input needs a role")
    return messages


def compaction_item(id: str, messages: list[Json]) -> Json:
    """It carries its messages, so that a client which stores nothing here can send it back."""
    encoded = b64encode(json.dumps(messages).encode()).decode()
    return {"id": id, "type": "compaction", "encrypted_content": COMPACTION_PREFIX + encoded}


def _compacted_messages(item: Item) -> list[Json]:
    with suppress(ValueError):
        if item.encrypted_content.startswith(COMPACTION_PREFIX):
            decoded = b64decode(item.encrypted_content.removeprefix(COMPACTION_PREFIX))
            return [dict(message) for message in _COMPACTED.validate_json(decoded)]
    raise InputError("a compaction item is damaged, or was not made by this server")


def input_items(transcript: Transcript) -> list[Json]:
    """All that a stored response was made from, earlier responses too, with ids of their own."""
    response, messages = transcript.response or {}, transcript.messages
    has_reply = response.get("status") in ("completed", "incomplete")
    items = (item for message in messages[: -1 if has_reply else None] for item in _items(message))
    return [
        {"id": f"input_{index}_{transcript.id}", "status": "completed"} | item
        for index, item in enumerate(items)
    ]


def _items(message: Json) -> Iterator[Json]:
    role, text = message["role"], message["content"]
    if role == "tool":
        output = text if isinstance(text, str) else _input_parts(text)
        yield {"type": "function_call_output", "call_id": message["tool_call_id"], "output": output}
    elif role != "assistant":
        yield {"type": "message", "role": role, "content": _input_parts(text)}
    else:
        if thought := message.get("reasoning_content"):
            content = [{"type": "reasoning_text", "text": thought}]
            yield {"type": "reasoning", "summary": [], "content": content}
        if text:
            content = [{"type": "output_text", "text": text, "annotations": []}]
            yield {"type": "message", "role": role, "content": content}
        for call in message.get("tool_calls", ()):
            yield {"type": "function_call", "call_id": call["id"], **call["function"]}


def _input_parts(content: str | list[Json]) -> list[Json]:
    parts: list[Json] = [{"text": content}] if isinstance(content, str) else content
    return [
        {"type": "input_text", "text": part["text"]}
        if "text" in part
        else {"type": "input_image", "image_url": part["image_url"]["url"], "detail": "auto"}
        for part in parts
    ]


def stored_item(transcripts: Transcripts, id: str) -> Item:
    """An item's id ends with its response's, so items need no index of their own."""
    with suppress(NotFoundError):
        transcript = transcripts.get(f"resp_{id.rpartition('_')[2]}", "response")
        output = transcript.response["output"] if transcript.response else []
        for item in input_items(transcript) if id.startswith("input_") else output:
            if item["id"] == id:
                return Item(**item)
    raise NotFoundError(f"there is no stored item {id!r:.200}")
