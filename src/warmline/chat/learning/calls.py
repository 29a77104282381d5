"""Learns a template's `CallFormat` by having it write sample calls.

What lies around the samples' names, keys and values is markup. What two calls both begin with is
the head, and what they both end with is the tail. The same goes for two arguments.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from warmline.chat.calls.reader import ARGUMENT_KEYS, NAME_KEYS
from warmline.chat.calls.scanner import Offer
from warmline.chat.calls.tool import Tool
from warmline.chat.learning.samples import (
    ANSWER,
    common_prefix,
    common_suffix,
    render_reply,
    split_after,
)
from warmline.chat.reply import Reply
from warmline.inputs.call_format import (
    Arguments,
    CallFormat,
    JsonArguments,
    JsonEnvelope,
    LiteralArguments,
    TaggedArguments,
)
from warmline.inputs.chat_template import ChatTemplate
from warmline.inputs.markers import ID, KEY, NAME, TYPE, marker, visible_atoms
from warmline.inputs.thinking import ThinkingFormat

Sample = tuple[str, dict[str, Any]]  # a tool's name, and arguments

_TOOL, _OTHER_TOOL, _KEY, _OTHER_KEY = "zqtoola", "zqtoolb", "zqkeya", "zqkeyb"
_WORD, _NUMBER = "zqvalue", 73104
_PROPERTIES = {key: {"type": "string", "description": "A key."} for key in (_KEY, _OTHER_KEY)}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
_FUNCTIONS = [
    {"name": name, "description": "A tool.", "parameters": _PARAMETERS}
    for name in (_TOOL, _OTHER_TOOL)
]
_TOOLS = [{"type": "function", "function": function} for function in _FUNCTIONS]
_ID_OR_INDEX = re.compile(r"zqcall\d{3}|\b\d\b")


class CallSampler:
    """Has a template write calls, and cuts them out of the turn."""

    def __init__(self, template: ChatTemplate, thinking: ThinkingFormat) -> None:
        self._template = template
        self._before_calls = marker(*thinking.markups).whole
        self._prompt = render_reply(template, None, _TOOLS)
        self._ending = render_reply(template, {"content": ANSWER}, _TOOLS).partition(ANSWER)[2]
        if thinking.text_closers:
            self._ending = self._ending.removeprefix(thinking.text_closers[0])

    def write(self, samples: Sequence[Sample]) -> str:
        """Empty if the template refuses these calls, or leaves one out."""
        # Some templates take arguments only as JSON text, and some calls only with no content.
        for content, encode in (("", dict), ("", json.dumps), (None, dict), (None, json.dumps)):
            calls = [
                {
                    "id": f"zqcall{index:03}",
                    "type": "function",
                    "function": {"name": name, "arguments": encode(arguments)},
                }
                for index, (name, arguments) in enumerate(samples)
            ]
            text = render_reply(self._template, {"content": content, "tool_calls": calls}, _TOOLS)
            if all(name in text for name, _ in samples):
                return self._calls_in(text)
        return ""

    def is_read_by(self, format: CallFormat) -> bool:
        """Tried on a call unlike those that formats are learned from."""
        arguments = {_OTHER_KEY: "a, b", _KEY: "c"}
        tools = {_OTHER_TOOL: Tool(_FUNCTIONS[1])}
        reply = Reply(ThinkingFormat(), Offer(format, tools))
        reply.feed(self.write([(_OTHER_TOOL, arguments)]), "stop")
        return [json.loads(call.text) for call in reply.calls] == [arguments]

    def _calls_in(self, text: str) -> str:
        text = text.removeprefix(common_prefix(self._prompt, text))
        while empty := self._before_calls.match(text.lstrip()):
            text = text.lstrip()[empty.end() :]
        # Some templates end the turn twice, or add instructions after it.
        end, _ = split_after(self._ending, 1)
        is_ended = end.strip().startswith("<") and end.strip() in text[text.rfind("zq") :]
        if is_ended and len(visible_atoms(self._ending)) == 1:
            return text[: text.index(end.strip(), text.rfind("zq"))].rstrip()
        return text.removesuffix(common_suffix(text, self._ending)).rstrip()


def learn_calls(sampler: CallSampler) -> CallFormat | None:
    with suppress(ValueError):  # from any step whose sample is not where it should be
        format = _learn(sampler)
        if sampler.is_read_by(format):
            return format
    return None


def _learn(sampler: CallSampler) -> CallFormat:
    sample = {_KEY: _WORD}
    one = _with_placeholders(sampler.write([(_TOOL, sample)]))
    arguments, written = _json_style(one, sample) or _keyed_style(sampler)
    before, after = one.split(written)
    opening = before.lstrip()
    if NAME not in opening + written:
        raise ValueError("the tool's name must come first")
    leads = (before.removesuffix(opening),)
    format = CallFormat(leads=leads, heads=(opening,), arguments=arguments, tail=after)
    if not (two := sampler.write([(_TOOL, sample), (_OTHER_TOOL, sample)])):
        return replace(format, separator=None)

    _, between, end = _with_placeholders(two).split(written)
    head = common_suffix(opening, between).lstrip()
    tail = common_prefix(after, between.removesuffix(head)).rstrip()
    return replace(
        format,
        opener=opening.removesuffix(head),
        heads=(head,),
        tail=tail,
        separator=between.removesuffix(head).removeprefix(tail),
        closer=max(after, end, key=len).removeprefix(tail),
    )


def _with_placeholders(text: str) -> str:
    return _ID_OR_INDEX.sub(ID, text).replace(_TOOL, NAME).replace(_OTHER_TOOL, NAME)


def _json_style(text: str, sample: dict[str, str]) -> tuple[Arguments, str] | None:
    """The style of the arguments, and their text, if they are JSON."""
    objects = []
    for brace in re.finditer("{", text):
        with suppress(ValueError):
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
            objects.append((value, text[brace.start() : end]))
    written = next((source for value, source in objects if value == sample), None)
    if written is None:
        return None
    for value, source in objects:
        if NAME in map(value.get, NAME_KEYS) and sample in map(value.get, ARGUMENT_KEYS):
            return JsonEnvelope(*source.split(written)), source
    return JsonArguments(), written


def _keyed_style(sampler: CallSampler) -> tuple[Arguments, str]:
    def markup(value: Any, shown: str) -> list[str]:
        """Around two arguments: before, within the first, between them, and after."""
        text = _with_placeholders(sampler.write([(_TOOL, {_KEY: value, _OTHER_KEY: value})]))
        before, within, between, _, after = re.split(f"{_KEY}|{_OTHER_KEY}|{shown}", text)
        return [before, within, between, after]

    before, assignment, between, after = markup(_NUMBER, str(_NUMBER))
    _, string_assignment, _, _ = markup(_WORD, _WORD)
    backward = sampler.write([(_TOOL, {_OTHER_KEY: _WORD, _KEY: _WORD})])
    is_sorted = backward.index(_KEY) < backward.index(_OTHER_KEY)

    if not (closer := common_prefix(between, after).rstrip()):
        quote = string_assignment.removeprefix(assignment)
        raw_quote = "" if quote in ("'", '"') else quote
        literals = LiteralArguments(assignment, between, raw_quote, is_sorted)
        return literals, _KEY + string_assignment + _WORD + quote

    key_opener = common_suffix(before, between.removeprefix(closer))
    separator = between.removeprefix(closer).removesuffix(key_opener)
    typed = re.sub(r"\b(number|integer)\b", TYPE, assignment)  # where a tag names the type
    openers = (key_opener + KEY + middle for middle in (string_assignment, typed))
    has_cdata = "<![CDATA[" in sampler.write([(_TOOL, {_KEY: "<\n&"})])
    tags = TaggedArguments(next(openers), next(openers), closer, separator, is_sorted, has_cdata)
    return tags, key_opener + _KEY + string_assignment + _WORD + closer
