"""A checkpoint's chat template, and messages in the form that it expects."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Any

from warmline.errors import InputError, LoadError
from warmline.inputs.images import as_png
from warmline.inputs.media import data_url
from warmline.inputs.model_json import read_model_json
from warmline.system.sandbox import OverLimit, Sandbox, SandboxError

# Of processor time. Some real templates go through all the messages for each of them.
SECONDS, SECONDS_PER_MESSAGE, MOST_SECONDS = 0.5, 0.001, 5.0
MAX_CHARACTERS = 2**25

# A rendering that may take seconds has a process of its own, so that it holds up no short chat.
MANY_MESSAGES = 500
_CHILD = Path(__file__).with_name("template_child.py")
_SANDBOX, _LONG_CHAT_WORKER = Sandbox(_CHILD), Sandbox(_CHILD)

# As Chat Completions, the Responses API, vLLM and transformers call them.
_IMAGE_PARTS = ("image_url", "input_image", "image_pil", "image")

Message = Mapping[str, Any]


class TemplateRefusal(InputError):
    """Messages that a template failed on, and might take in another form."""


def start_renderer() -> None:
    """Starts the process that renders templates, if it is not running, and does not wait."""
    _SANDBOX.start()


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        self.sources = sources  # by name: "default", and perhaps "tool_use"
        self.source = "".join(sources.values())  # in which to look for a family's markers
        self._special_tokens = special_tokens
        if sources:
            start_renderer()  # so that it gets ready while the model loads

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
        context = {
            "documents": None,
            **self._special_tokens,
            **(variables or {}),
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
        }
        seconds = min(SECONDS + SECONDS_PER_MESSAGE * len(messages), MOST_SECONDS)
        moment = (now or datetime.now()).isoformat()
        worker = _LONG_CHAT_WORKER if len(messages) > MANY_MESSAGES else _SANDBOX
        try:
            text = worker.call(
                "render", seconds, self.sources, name, context, moment, MAX_CHARACTERS + 1
            )
        except SandboxError as error:
            raise TemplateRefusal(f"the chat template refused these messages: {error}") from None
        except OverLimit as excess:
            raise InputError(f"the chat template {excess}") from None
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(
                f"messages, tools and chat_template_kwargs must be made of JSON's types: {error}"
            ) from error
        if len(text) > MAX_CHARACTERS:
            raise InputError(f"the chat template writes more than {MAX_CHARACTERS:,} characters")
        return text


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
    """In the form that templates expect: content as `read_content` gives, arguments decoded."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("messages must be a list of at least one message")
    return [*map(_normalize, messages)]


def _normalize(message: Message) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f"a message needs a role and content, unlike {message!r:.80}")
    if "content" not in message and not message.get("tool_calls"):
        raise InputError(f"a {message['role']:.40} message has no content")
    normal = {**message, "content": read_content(message.get("content"))}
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
    raise InputError("this content must be text or text parts; images are not supported here")


def read_content(content: object) -> str | list[dict[str, Any]]:
    """One string; or if it has images, OpenAI's `text` and `image_url` parts."""
    if not isinstance(content, list) or not any(map(_is_image, content)):
        return content_text(content)
    parts: list[dict[str, Any]] = []
    for is_image, group in groupby(content, _is_image):
        run = list(group)
        parts += map(_image, run) if is_image else [{"type": "text", "text": content_text(run)}]
    return parts


def content_summary(content: object) -> str:
    """For a person to read, with a word for each image."""
    if isinstance(read := read_content(content), str):
        return read
    return " ".join(part.get("text", "[image]") for part in read)


def image_part(url: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}


def _is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _IMAGE_PARTS


def _image(part: Mapping[str, Any]) -> dict[str, Any]:
    source = part.get(part["type"]) or part.get("image_url") or part.get("url")
    source = source.get("url") if isinstance(source, Mapping) else source
    if not source:
        raise InputError(f"images need a url, which this {part['type']} part lacks")
    return image_part(source if isinstance(source, str) else data_url(as_png(source)))


def _decode_arguments(calls: Any) -> list[dict[str, Any]]:
    decoded = []
    try:
        for call in calls:
            function = dict(call.get("function", call))
            function["arguments"] = _as_mapping(function.get("arguments"))
            decoded.append({**call, "function": function} if "function" in call else function)
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"tool_calls must be a list of functions: {error}") from error
    return decoded


def _as_mapping(arguments: object) -> Mapping[str, Any]:
    """Templates take nothing else, so a call that was cut short, or is odd, is shown with none."""
    with suppress(ValueError):
        for _ in range(2):  # some clients encode them twice
            arguments = read_model_json(arguments) if isinstance(arguments, str) else arguments
    return arguments if isinstance(arguments, Mapping) else {}
