"""Reads a value as models write them: in JSON, as a Python literal, or with Gemma's raw strings."""

import json
import math
import re
from typing import Any

from warmline.inputs.markers import SPACE, Cursor, Parsing, marker
from warmline.inputs.model_json import MAX_DEPTH

_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"""[^\n:=,(){}\[\]<>"']*""")
_UNQUOTED = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_CONSTANTS = {"True": True, "False": False, "None": None}
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U000[0-9a-fA-F]{5}|.)", re.DOTALL)
_ESCAPED = dict(zip("bfnrt\"'/\\", "\b\f\n\r\t\"'/\\", strict=True))


class Unreadable(ValueError):
    """Text that is not what it began as."""


class LiteralReader:
    """It forgives what has only one meaning, such as a raw newline or a trailing comma."""

    def __init__(self, cursor: Cursor, raw_quote: str = "") -> None:
        self._cursor, self._raw_quote = cursor, marker(raw_quote) if raw_quote else None

    def value(self, depth: int = 1, ends: str = "") -> Parsing[Any]:
        """If `ends` are given, a quote closes a string only before one of them."""
        if depth > MAX_DEPTH:
            raise Unreadable
        cursor = self._cursor
        yield from cursor.run(SPACE)
        if (string := (yield from self._string(ends))) is not None:
            return string
        if (yield from self._take("{")):
            members: dict[str, Any] = {}
            while (key := (yield from self.next_key(":", "}", not members))) is not None:
                members[key] = yield from self.value(depth + 1)
            return members
        if (yield from self._take("[")):
            items: list[Any] = []
            while (yield from self._has_more("]", not items)):
                items.append((yield from self.value(depth + 1)))
            return items
        return _scalar((yield from cursor.run(_WORD)))

    def next_key(self, assignment: str, closer: str, is_first: bool) -> Parsing[str | None]:
        """Moves to the next member's value. After the last, it passes `closer` and gives None."""
        if not (yield from self._has_more(closer, is_first)):
            return None
        key = yield from self._string()
        if key is None and not (key := (yield from self._cursor.run(_BARE_KEY)).strip()):
            raise Unreadable
        if not (yield from self._take(assignment)):
            raise Unreadable
        yield from self._cursor.run(SPACE)
        return key

    def _has_more(self, closer: str, is_first: bool) -> Parsing[bool]:
        is_separated = is_first or (yield from self._take(","))
        if (yield from self._take(closer)):
            return False
        if not is_separated:
            raise Unreadable
        return True

    def _take(self, character: str) -> Parsing[bool]:
        yield from self._cursor.run(SPACE)
        is_next = (yield from self._cursor.peek()) == character
        self._cursor.advance(is_next)
        return is_next

    def _string(self, ends: str = "") -> Parsing[str | None]:
        cursor = self._cursor
        if self._raw_quote and (yield from cursor.skip(self._raw_quote)):
            start = cursor.position
            if not (closing := (yield from cursor.find(self._raw_quote))):
                raise Unreadable
            text = cursor.since(start)
            cursor.pass_over(closing)
            return text
        if (quote := (yield from cursor.peek())) not in _UNQUOTED:
            return None
        cursor.advance(1)
        start = cursor.position
        while True:
            yield from cursor.run(_UNQUOTED[quote])
            length, is_escape = cursor.position - start, (yield from cursor.peek()) == "\\"
            cursor.advance(is_escape)
            if not (yield from cursor.peek()):
                raise Unreadable
            cursor.advance(1)
            if ends and not is_escape:
                yield from cursor.run(SPACE)
            if not is_escape and (not ends or (yield from cursor.peek()) in ends):
                return _unescaped(cursor.since(start)[:length])


def read_literal(text: str) -> Any:
    """Of a whole text."""
    cursor = Cursor()
    cursor.feed(text)
    cursor.has_ended = True
    try:
        next(LiteralReader(cursor).value())
    except StopIteration as done:
        if not cursor.rest.strip():
            return done.value
    raise Unreadable


def _scalar(word: str) -> Any:
    try:
        value = _CONSTANTS[word] if word in _CONSTANTS else json.loads(word)
    except ValueError as error:
        raise Unreadable from error
    if isinstance(value, float) and not math.isfinite(value):
        raise Unreadable
    return value


def _unescaped(body: str) -> str:
    """An escape that means nothing, as in a path or a regex, keeps its backslash.

    Beside one, nothing says whether \\n is a newline or, as in C:\\Users\\nina, two characters.
    """
    codes = {code for code in _ESCAPE.findall(body) if len(code) == 1}
    if codes & {*"bfnrt"} and codes - {*_ESCAPED, "\n"}:
        raise Unreadable

    def meaning(escape: re.Match[str]) -> str:
        code = escape[1]
        return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, escape[0])

    try:  # through UTF-16, which joins surrogate pairs and refuses half of one
        return _ESCAPE.sub(meaning, body).encode("utf-16-le", "surrogatepass").decode("utf-16-le")
    except UnicodeError as error:
        raise Unreadable from error
