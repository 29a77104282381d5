"""Reads one call, from the end of its head to the end of its arguments."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from warmline.chat.calls.literals import LiteralReader, Unreadable, read_literal
from warmline.chat.calls.tool import Call, Tool
from warmline.inputs.call_format import CallFormat, JsonEnvelope, LiteralArguments, TaggedArguments
from warmline.inputs.markers import SPACE, Cursor, Parsing, marker
from warmline.inputs.model_json import read_model_json

NAME_KEYS, ARGUMENT_KEYS = ("name", "tool_name"), ("arguments", "parameters", "args")
_IGNORED_KEYS = ("type", "id")
_CONTENT_TYPE = re.compile(r" (json|code)$")  # which harmony may put after a name
_CDATA = re.compile(r"<!\[CDATA\[(.*)\]\]>", re.DOTALL)
_ESCAPE = re.compile(r"\\.")


class CallReader:
    """Raises `Unreadable` for what is no call of an offered tool, or breaks a strict schema."""

    def __init__(self, cursor: Cursor, format: CallFormat, tools: Mapping[str, Tool]) -> None:
        self._cursor, self._format, self._tools = cursor, format, tools
        self._name: str | None = None
        self._json: str | None = None  # the arguments, once they are whole
        self._json_start: int | None = None
        # Of arguments that are not JSON: each whole value's possible readings, and the open one.
        self._readings: dict[str, list[Any]] = {}
        self._open_key, self._value_start = "", 0

    def read(self, name: str | None) -> Parsing[Call]:
        """`name` is the head's, if it has one."""
        arguments = self._format.arguments
        if name is not None:
            self._set_name(_CONTENT_TYPE.sub("", name.strip()))
        if isinstance(arguments, JsonEnvelope):
            return (yield from self.read_envelope(is_announced=True))
        if isinstance(arguments, TaggedArguments):
            yield from self._read_tagged(arguments)
        elif isinstance(arguments, LiteralArguments):
            yield from self._read_keywords(arguments)
        else:
            yield from self._read_json()
        return self._whole_call()

    def read_envelope(self, is_announced: bool) -> Parsing[Call]:
        """Unless markup announced it, an object with no arguments is likelier an answer."""
        cursor, literals, envelope = (
            self._cursor,
            LiteralReader(self._cursor),
            self._format.arguments,
        )
        ignored = (*_IGNORED_KEYS, *(envelope.keys if isinstance(envelope, JsonEnvelope) else ()))
        if not (yield from cursor.skip(marker("{", "[{"))):
            raise Unreadable
        is_first, has_stray_value = True, False
        while (key := (yield from literals.next_key(":", "}", is_first))) is not None:
            is_first = False
            if key in NAME_KEYS:
                self._set_name((yield from literals.value()))
            elif key in ARGUMENT_KEYS and self._json is None:
                yield from self._read_json()
                if is_announced and (yield from self._lacks_last_brace()):
                    break
            elif key in ignored and key not in ARGUMENT_KEYS:
                has_stray_value |= (yield from literals.value()) != "function"
            else:  # perhaps an argument out of place, which must not be lost
                raise Unreadable
        # In {"name": "f", "id": 7}, the id may be an argument.
        if self._json is None and (has_stray_value or not is_announced):
            raise Unreadable
        return self._whole_call()

    def cut_call(self) -> Call | None:
        """What there is of the call, when the cap has ended the reply inside it."""
        if self._name is None:
            return None
        if self._json is not None:
            with suppress(Unreadable):
                return self._whole_call()
        text = self._begun(self._json_start) if self._json_start is not None else ""
        if self._readings or self._open_key:
            whole = self._tools[self._name].schema.best_reading(self._readings) or {}
            text = _as_json(whole)[:-1]
            if self._open_key:
                text = _as_json(whole | {self._open_key: self._begun(self._value_start)})[:-2]
        return Call(self._name, text.rstrip().rstrip("}") or "{", is_cut=True)

    def _begun(self, start: int) -> str:
        return self._cursor.since(start) + self._cursor.rest

    def _open(self, key: str) -> None:
        if key in self._readings:  # one of its two values would be lost
            raise Unreadable
        self._open_key, self._value_start = key, self._cursor.position

    def _set_name(self, name: object) -> None:
        if not isinstance(name, str) or name not in self._tools or self._name not in (None, name):
            raise Unreadable
        self._name = name

    def _whole_call(self) -> Call:
        if self._name is None:
            raise Unreadable
        tool, text = self._tools[self._name], self._json
        if text is None:
            if (arguments := tool.schema.best_reading(self._readings)) is None:
                raise Unreadable
            text = _as_json(arguments)
        if tool.is_strict and tool.schema.problem_with(text):
            raise Unreadable
        return Call(self._name, text)

    def _lacks_last_brace(self) -> Parsing[bool]:
        """Small models often forget it, and go on to the closing tag."""
        yield from self._cursor.run(SPACE)
        return (yield from self._cursor.peek()) in ("", "<")

    def _read_json(self) -> Parsing[None]:
        yield from self._cursor.run(SPACE)
        self._json_start = self._cursor.position
        value = yield from LiteralReader(self._cursor).value()
        text = self._cursor.since(self._json_start)
        if isinstance(value, str):  # encoded twice, as in OpenAI's API
            text, value = value, read_literal(value or "{}")
        if not isinstance(value, dict | None):
            raise Unreadable
        self._json = _as_json(value or {})
        with suppress(ValueError):  # valid JSON stays as it is, down to a number's digits
            self._json = text if isinstance(read_model_json(text), dict) else self._json

    def _read_keywords(self, style: LiteralArguments) -> Parsing[None]:
        literals, closer = (
            LiteralReader(self._cursor, style.raw_quote),
            self._format.end_of_arguments,
        )
        assignment = style.assignment.strip()
        while (
            key := (yield from literals.next_key(assignment, closer, not self._readings))
        ) is not None:
            self._open(key)
            # Templates of this style don't escape quotes, so neither may their models.
            self._readings[key] = [(yield from literals.value(2, ends="," + closer))]
            self._open_key = ""

    def _read_tagged(self, tags: TaggedArguments) -> Parsing[None]:
        cursor, has_types = self._cursor, tags.string_opener != tags.value_opener
        words = []
        while not (yield from cursor.look(marker(self._format.end_of_arguments))):
            if self._readings and tags.separator.strip():
                yield from cursor.skip(marker(tags.separator))
            as_string = yield from cursor.skip(marker(tags.string_opener))
            if not (opened := as_string or (yield from cursor.skip(marker(tags.value_opener)))):
                raise Unreadable
            key = opened[1]
            self._open(key)
            yield from self._find_end_of_value(key, may_be_string=bool(as_string))
            word = _unpadded(cursor.since(self._value_start), tags)
            words.append(word)
            self._readings[key] = [word] if has_types and as_string else _readings(word)
            if not as_string:
                self._readings[key].sort(key=lambda reading: reading is word)
            self._open_key = ""
            yield from cursor.skip(marker(tags.closer))
        self._check_pairing(words, tags)

    def _check_pairing(self, words: list[str], tags: TaggedArguments) -> None:
        """A value may open another and not close it. That is text, unless the keys say otherwise.

        If it opens an argument that the call lacks, the model forgot a closing tag. If the call has
        a key that its tool lacks, the value holds markup like the format's, and was cut at it.
        """
        assert self._name is not None
        if (tool := self._tools[self._name]).is_strict:  # its grammar has placed the tags
            return
        opener, closer = marker(tags.string_opener, tags.value_opener), marker(tags.closer)
        missing, unknown = tool.keys - self._readings.keys(), self._readings.keys() - tool.keys
        for word in words:
            keys = [match[match.lastindex or 0] for match in opener.whole.finditer(word)]
            is_unpaired = len(keys) > len(closer.whole.findall(word))
            if is_unpaired and (unknown or missing.intersection(keys)):
                raise Unreadable

    def _find_end_of_value(self, key: str, may_be_string: bool) -> Parsing[None]:
        """Closing tags within the strings of a JSON array or object don't end it."""
        cursor, ends = self._cursor, marker(*self._format.ends_of_value)
        yield from cursor.run(SPACE)
        empty: dict[str, object] = {"[": [], "{": {}}
        container = empty.get((yield from cursor.peek()))
        quotes = 0
        while True:
            start = cursor.position
            if not (end := (yield from cursor.find(ends))):
                raise Unreadable
            if container is None:
                return
            quotes += _ESCAPE.sub("", cursor.since(start)).count('"')
            if quotes % 2 == 0 or (may_be_string and self._fits_text_as_well(key, container)):
                return
            may_be_string = False
            quotes += end[0].count('"')
            cursor.pass_over(end)

    def _fits_text_as_well(self, key: str, container: object) -> bool:
        assert self._name is not None and isinstance(self._format.arguments, TaggedArguments)
        if self._format.arguments.string_opener != self._format.arguments.value_opener:
            return True
        readings = {key: [self._cursor.since(self._value_start), container]}
        best = self._tools[self._name].schema.best_reading(readings)
        return best is None or isinstance(best[key], str)


def _unpadded(word: str, tags: TaggedArguments) -> str:
    """Without what belongs to its tags, and with any other whitespace."""
    after_opener = tags.string_opener[len(tags.string_opener.rstrip()) :]
    before_closer = tags.closer.removesuffix(tags.closer.lstrip())
    word = word.removeprefix(after_opener).removesuffix(before_closer)
    section = tags.has_cdata and _CDATA.fullmatch(word)
    return section[1] if section else word


def _readings(word: str) -> list[Any]:
    """What a bare word may mean, likeliest first. 3.10 is likelier a version than a number."""
    try:
        value = read_literal(word)
    except Unreadable:
        return [word]
    is_natural = isinstance(value, list | dict) or word in (json.dumps(value), str(value))
    return [value, word] if is_natural and not isinstance(value, str) else [word, value]


def _as_json(arguments: dict[str, Any]) -> str:
    return json.dumps(arguments, ensure_ascii=False)
