"""Rewrites of a conversation that the APIs allow, for a chat template that can't take it as it is.

None knows any template. The renderer tries them, and keeps only those that its template needs.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import groupby
from typing import Any

from warmline.chat import tool_fallback

Fields = dict[str, Any]

CALL_ID_LENGTH = 9  # in letters and digits: Mistral's templates take no other
FILLER = "..."  # a turn that nobody took; some templates refuse an empty one


@dataclass(frozen=True)
class TemplateInput:
    messages: list[Fields]
    tools: list[Mapping[str, Any]] | None
    variables: Mapping[str, Any]


Repair = Callable[[TemplateInput], TemplateInput]


def _of_messages(rewrite: Callable[[list[Fields]], Iterator[Fields]]) -> Repair:
    return lambda given: replace(given, messages=[*rewrite(given.messages)])


def _exchanges(messages: list[Fields]) -> Iterator[tuple[Fields, list[Fields]]]:
    """Each message, and the tool results that follow its calls."""
    index = 0
    while index < len(messages):
        end = index + 1
        if "tool_calls" in messages[index]:
            while end < len(messages) and messages[end]["role"] == "tool":
                end += 1
        yield messages[index], messages[index + 1 : end]
        index = end


def _answered_calls(calls: list[Fields], results: list[Fields]) -> list[int]:
    """For each result, the index of its call: by id, or failing that by order."""
    by_id = {str(call.get("id")): index for index, call in enumerate(calls)}
    by_id = by_id if len(by_id) == len(calls) else {}
    return [
        by_id.get(str(result.get("tool_call_id")), min(index, len(calls) - 1))
        for index, result in enumerate(results)
    ]


@_of_messages
def complete_calls(messages: list[Fields]) -> Iterator[Fields]:
    """Gives each call a type and a short id, and each result its call's id and name."""
    for position, (message, results) in enumerate(_exchanges(messages)):
        if "tool_calls" not in message:
            yield message
            continue
        given = message["tool_calls"]
        calls = [
            {
                "id": _short_id(call.get("id") or (position, index)),
                "type": "function",
                "function": call.get("function", call),
            }
            for index, call in enumerate(given)
        ]
        yield message | {"tool_calls": calls}
        for result, index in zip(results, _answered_calls(given, results), strict=True):
            call = calls[index]
            yield result | {"tool_call_id": call["id"], "name": call["function"].get("name")}


def _short_id(id: object) -> str:
    if isinstance(id, str) and len(id) == CALL_ID_LENGTH and id.isalnum():
        return id
    return sha256(ascii(id).encode()).hexdigest()[:CALL_ID_LENGTH]


def complete_tools(given: TemplateInput) -> TemplateInput:
    """Adds the descriptions, the parameters and the list itself, all of which are optional."""

    def completed(function: Fields) -> Fields:
        schema = {"type": "object", "properties": {}} | _mapping(function.get("parameters"))
        return function | {"description": function.get("description") or "", "parameters": schema}

    return _with_functions(given, completed)


def flatten_schemas(given: TemplateInput) -> TemplateInput:
    """For templates that walk a schema and know few of its forms. It moves to the description."""

    def flat_property(schema: Fields) -> Fields:
        kind = schema.get("type")
        kind = kind if kind in ("integer", "number", "boolean", "object", "array") else "string"
        rest = {k: v for k, v in schema.items() if k != "description" and (k, v) != ("type", kind)}
        notes = (schema.get("description"), rest and json.dumps(rest, ensure_ascii=False))
        flat = {"type": kind, "description": " ".join(str(note) for note in notes if note)}
        return flat | {"items": {"type": "object"}} if kind == "array" else flat

    def flattened(function: Fields) -> Fields:
        schema = _mapping(function.get("parameters"))
        listed = _mapping(schema.pop("properties", None))
        required = schema.pop("required", None)
        flat = {
            "type": schema.pop("type", "object"),
            "properties": {name: flat_property(_mapping(part)) for name, part in listed.items()},
            "required": [n for n in listed if isinstance(required, list) and n in required],
        }
        notes = (function.get("description"), schema and json.dumps(schema, ensure_ascii=False))
        description = " ".join(str(note) for note in notes if note)
        return {"name": function["name"], "description": description, "parameters": flat}

    return _with_functions(given, flattened)


def _with_functions(given: TemplateInput, rewrite: Callable[[Fields], Fields]) -> TemplateInput:
    functions = (rewrite(dict(tool["function"])) for tool in given.tools or ())
    return replace(given, tools=[{"type": "function", "function": f} for f in functions])


def _mapping(value: object) -> Fields:
    return dict(value) if isinstance(value, Mapping) else {}


@_of_messages
def one_call_per_message(messages: list[Fields]) -> Iterator[Fields]:
    """Parallel calls become a series, each followed by its result."""
    for message, results in _exchanges(messages):
        calls = message.get("tool_calls", ())
        if not calls:
            yield message
        answers: list[list[Fields]] = [[] for _ in calls]
        for result, index in zip(results, _answered_calls(calls, results), strict=True):
            answers[index].append(result)
        for index, call in enumerate(calls):
            caller = {"role": message["role"], "content": ""} if index else message
            yield caller | {"tool_calls": [call]}
            yield from answers[index]


@_of_messages
def one_system_message(messages: list[Fields]) -> Iterator[Fields]:
    """Joins those at the start. Later ones stay in place as a user's text, to keep the prefix."""
    leading = next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))
    if leading:
        yield _joined(messages[:leading])
    yield from _systems_as_user(messages[leading:])


def _systems_as_user(messages: list[Fields]) -> Iterator[Fields]:
    for _, group in groupby(messages, lambda message: message["role"] in ("system", "user")):
        run = list(group)
        has_system = any(message["role"] == "system" for message in run)
        yield from [_joined(run) | {"role": "user"}] if has_system else run


def _joined(messages: list[Fields]) -> Fields:
    joined = {name: value for message in messages for name, value in message.items()}
    return joined | {"content": "\n\n".join(m["content"] for m in messages if m["content"])}


@_of_messages
def stray_results_as_text(messages: list[Fields]) -> Iterator[Fields]:
    """A result whose call is gone, as after a client's own trimming, becomes a user's text."""
    for message, results in _exchanges(messages):
        if message["role"] == "tool":
            yield {"role": "user", "content": tool_fallback.RESULT.format(message["content"])}
        else:
            yield from (message, *results)


@_of_messages
def alternate_roles(messages: list[Fields]) -> Iterator[Fields]:
    """User and assistant take turns, the user first. Calls and results are the assistant's turn."""
    last: Fields = {"role": "system"}
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        if role == "assistant" and last["role"] == "system":
            yield {"role": "user", "content": FILLER}
        elif role == "user" and (last["role"] == "tool" or "tool_calls" in last):
            yield {"role": "assistant", "content": FILLER}
        if role in ("user", "assistant"):
            calls = [call for message in run for call in message.get("tool_calls", ())]
            run = [_joined(run) | ({"tool_calls": calls} if calls else {})]
        yield from run
        last = run[-1]
    if last["role"] == "system":
        yield {"role": "user", "content": FILLER}


@_of_messages
def fill_empty_messages(messages: list[Fields]) -> Iterator[Fields]:
    for message in messages:
        is_empty = not (message["content"] or "tool_calls" in message)
        yield message | {"content": FILLER} if is_empty else message


@_of_messages
def add_empty_reasoning(messages: list[Fields]) -> Iterator[Fields]:
    for message in messages:
        yield {"reasoning_content": ""} | message if message["role"] == "assistant" else message


@_of_messages
def text_beside_calls_as_reasoning(messages: list[Fields]) -> Iterator[Fields]:
    """For templates that have no other place for it."""
    for message in messages:
        if "tool_calls" in message and message["content"]:
            thoughts = (message.get("reasoning_content"), message["content"])
            thought = "\n\n".join(str(each) for each in thoughts if each)
            message = message | {"content": "", "reasoning_content": thought}
        yield message


@_of_messages
def no_content_beside_calls(messages: list[Fields]) -> Iterator[Fields]:
    """DeepSeek-R1's template shows calls only in a message whose content is None."""
    for message in messages:
        is_bare = "tool_calls" in message and not message["content"]
        yield message | {"content": None} if is_bare else message


@_of_messages
def arguments_as_json(messages: list[Fields]) -> Iterator[Fields]:
    def encoded(call: Fields) -> Fields:
        function = call.get("function", call)
        arguments = json.dumps(function["arguments"], ensure_ascii=False, default=dict)
        return call | {"function": function | {"arguments": arguments}}

    for message in messages:
        calls = [*map(encoded, message.get("tool_calls", ()))]
        yield message | {"tool_calls": calls} if calls else message


def drop_effort(given: TemplateInput) -> TemplateInput:
    """It is a hint, and templates know different levels from those of the APIs."""
    variables = {name: v for name, v in given.variables.items() if name != "reasoning_effort"}
    return replace(given, variables=variables)


@_of_messages
def calls_and_results_as_text(messages: list[Fields]) -> Iterator[Fields]:
    yield from tool_fallback.with_tools_as_text(messages, [])


# From the least change to the most.
_FOR_ANY_TEMPLATE = (
    complete_calls,
    complete_tools,
    one_system_message,
    one_call_per_message,
    stray_results_as_text,
    alternate_roles,
    fill_empty_messages,
    add_empty_reasoning,
    text_beside_calls_as_reasoning,
    drop_effort,
    _of_messages(_systems_as_user),
    flatten_schemas,
)
# Each starts afresh, since what the later ones add would break templates that don't need it.
REPAIR_SERIES: tuple[tuple[Repair, ...], ...] = (
    _FOR_ANY_TEMPLATE,
    (arguments_as_json, *_FOR_ANY_TEMPLATE, no_content_beside_calls),
    (calls_and_results_as_text, *_FOR_ANY_TEMPLATE),
)
