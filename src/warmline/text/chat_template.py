"""Renders a conversation with the checkpoint's Jinja template, as transformers does."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from warmline.errors import InputError, LoadError

Message = Mapping[str, Any]


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        self.sources = sources  # by name: "default", and perhaps "tool_use"
        self._special_tokens = special_tokens

    @cached_property
    def _environment(self) -> jinja2.Environment:
        environment = ImmutableSandboxedEnvironment(
            loader=jinja2.DictLoader(self.sources),
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[loopcontrols, _GenerationTag],
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        return environment

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
        now: datetime | None = None,
    ) -> str:
        name = "tool_use" if tools and "tool_use" in self.sources else "default"
        if name not in self.sources:
            raise InputError("this model has no chat template; give it plain prompts with generate")
        if not isinstance(variables or {}, Mapping):
            raise InputError("chat_template_kwargs must map names to values")
        context = {
            "documents": None,
            **self._special_tokens,
            **(variables or {}),
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
            "strftime_now": (now or datetime.now()).strftime,
        }
        try:
            return self._environment.get_template(name).render(context)
        except Exception as error:  # a template can fail in any way that Python can
            raise InputError(f"the chat template refused these messages: {error}") from error


def read_templates(folder: Path, configured: object) -> dict[str, str]:
    """Template files win over the `chat_template` field of the tokenizer's config."""
    files = {file.stem: file for file in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    try:
        if files:
            return {name: file.read_text("utf-8-sig") for name, file in files.items()}
        if isinstance(configured, list):
            return {entry["name"]: entry["template"] for entry in configured}
    except (OSError, UnicodeError, KeyError, TypeError) as error:
        raise LoadError(f"the chat template in {folder} can't be read: {error!r}") from error
    return {"default": configured} if isinstance(configured, str) else {}


def normalize_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """In the form that templates expect: content as one string, and tool arguments decoded."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("messages must be a list of at least one message")
    return [*map(_normalize, messages)]


def _normalize(message: Message) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f"a message needs a role and content, unlike {message!r:.80}")
    if "content" not in message and not message.get("tool_calls"):
        raise InputError(f"a {message['role']:.40} message has no content")
    normal = {**message, "content": content_text(message.get("content"))}
    if calls := normal.pop("tool_calls", None):
        normal["tool_calls"] = _decode_arguments(calls)
    return normal


def content_text(content: object) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        return "\n".join(part["text"] for part in content)
    raise InputError("a message's content must be text or text parts; images are not supported")


def _decode_arguments(calls: Any) -> list[dict[str, Any]]:
    decoded = []
    try:
        for call in calls:
            function = dict(call.get("function", call))
            if isinstance(function.get("arguments"), str):
                function["arguments"] = _decoded(function["arguments"])
            decoded.append({**call, "function": function} if "function" in call else function)
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"tool_calls must be a list of functions: {error}") from error
    return decoded


def _decoded(arguments: str) -> object:
    """A call that was cut short is still a mapping, or templates would end its conversation."""
    try:
        return json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        return {"unfinished": arguments}


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and prints what it encloses."""

    def __init__(self, environment: jinja2.Environment) -> None:
        super().__init__(environment)
        self.tags = {"generation"}

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
