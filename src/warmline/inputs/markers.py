"""Finds a format's markup in text that arrives in pieces, with the same result at any split."""

import re
from collections.abc import Generator
from functools import lru_cache
from io import SEEK_END, StringIO
from typing import TypeVar

T = TypeVar("T")

# A parser, written as a generator that yields whenever it needs more text.
Parsing = Generator[None, None, T]

# Placeholders in markup: a tool's name, an argument's key, a call's id or index, a value's type.
NAME, KEY, ID, TYPE = "$NAME", "$KEY", "$ID", "$TYPE"
PLACEHOLDER = re.compile(r"(\$(?:NAME|KEY|ID|TYPE))")
TAG = re.compile(r"<[^<>\s$]+>|\[/?[A-Z_]+\]")  # what is often a single token
SPACE = re.compile(r"\s*")

_ATOM = re.compile(rf"{PLACEHOLDER.pattern}|{TAG.pattern}|\w+|.", re.DOTALL)
# Each repetition is bounded, so that a marker never holds back more than a fixed amount of text.
_MAX_GAP, _MAX_WORD = 32, 256
_GAP = rf"[ \t\r\n]{{0,{_MAX_GAP}}}"
_PLACEHOLDERS = {
    NAME: rf'[^\s<>"(){{}}\[\],`][^\n<>"(){{}}\[\],`]{{0,{_MAX_WORD - 1}}}',
    KEY: rf'[^\n<>"]{{1,{_MAX_WORD}}}',
    ID: rf"[\w.:-]{{1,{_MAX_WORD}}}",
    TYPE: rf"\w{{1,{_MAX_WORD}}}",
}


def atoms(markup: str) -> list[str]:
    """Its placeholders, tags, words and other characters."""
    return [match[0] for match in _ATOM.finditer(markup)]


def visible_atoms(markup: str) -> list[str]:
    return [atom for atom in atoms(markup) if not atom.isspace()]


class Marker:
    """Any of some pieces of markup, whatever the whitespace between their atoms.

    A match's last group is the first name or key in it.
    """

    def __init__(self, markups: tuple[str, ...]) -> None:
        options = sorted(filter(None, map(visible_atoms, markups)), key=len, reverse=True)
        self.whole = re.compile("|".join(map(_whole_pattern, options)) or "(?!)")
        self.begun = re.compile("|".join(map(_begun_pattern, options)) or "(?!)")
        self.max_length = max((sum(map(_max_length, option)) for option in options), default=0)
        self._first_tags = tuple(option[0] for option in options if TAG.fullmatch(option[0]))

    def has_opened(self, text: str) -> bool:
        """Whether the text starts with one of its opening tags, and so is surely markup."""
        return text.lstrip().startswith(self._first_tags)


@lru_cache(maxsize=1024)
def marker(*markups: str) -> Marker:
    return Marker(markups)


def _whole_pattern(option: list[str]) -> str:
    patterns = [_PLACEHOLDERS.get(atom) or re.escape(atom) for atom in option]
    if (at := next((i for i, a in enumerate(option) if a in (NAME, KEY)), None)) is not None:
        patterns[at] = f"({patterns[at]})"
    return _GAP.join(patterns)


def _begun_pattern(option: list[str]) -> str:
    """Matches a prefix of the markup that reaches the end of the text, and that could grow."""
    steps: list[str] = []
    for atom in option:
        steps += [_PLACEHOLDERS[atom]] if atom in _PLACEHOLDERS else map(re.escape, atom)
        steps.append(_GAP)
    first, *rest = steps[: -1 if option[-1] in _PLACEHOLDERS else -2] or ["(?!)"]
    return first + "".join(rf"(?:{step}|\Z)" for step in rest) + r"\Z"


def _max_length(atom: str) -> int:
    return _MAX_GAP + (_MAX_WORD if atom in _PLACEHOLDERS else len(atom))


_LEADING_GAP = re.compile(_GAP)


class Cursor:
    """A position in growing text. It only moves forward, so parsing takes linear time."""

    def __init__(self) -> None:
        self.has_ended = False
        self.position = 0
        self._history = StringIO(newline="")
        self._window, self._at = "", 0  # the latest text, and the position within it

    def feed(self, text: str) -> None:
        self._history.write(text)
        self._window, self._at = self.rest + text, 0

    @property
    def rest(self) -> str:
        return self._window[self._at :]

    def ahead(self, most: int) -> str:
        return self._window[self._at : self._at + most]

    def since(self, start: int) -> str:
        self._history.seek(start)
        text = self._history.read(self.position - start)
        self._history.seek(0, SEEK_END)
        return text

    def advance(self, characters: int) -> None:
        self._at += characters
        self.position += characters

    def peek(self) -> Parsing[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._window) and not self.has_ended:
            yield
        return self._window[self._at : self._at + 1]

    def run(self, repeated: re.Pattern[str]) -> Parsing[str]:
        """Passes the longest run of a character class, given as `[...]*`, and returns it."""
        start = self.position
        while True:
            match = repeated.match(self._window, self._at)
            self.advance(len(match[0]) if match else 0)
            if self._at < len(self._window) or self.has_ended:
                return self.since(start)
            yield

    def look(self, marker: Marker) -> Parsing[re.Match[str] | None]:
        """The marker, if it comes next but for whitespace. Does not move."""
        while True:
            gap = _LEADING_GAP.match(self._window, self._at)
            at = gap.end() if gap else self._at
            is_open = at == len(self._window) or marker.begun.match(self._window, at)
            if self.has_ended or not is_open:
                return marker.whole.match(self._window, at)
            yield

    def skip(self, marker: Marker) -> Parsing[re.Match[str] | None]:
        if match := (yield from self.look(marker)):
            self.pass_over(match)
        return match

    def pass_over(self, match: re.Match[str]) -> None:
        """Moves to the end of what `look` or `find` has just returned."""
        self.advance(match.end() - self._at)

    def find(self, marker: Marker) -> Parsing[re.Match[str] | None]:
        """Moves to the start of the marker's next occurrence, or else to the end."""
        while True:
            match, end = marker.whole.search(self._window, self._at), len(self._window)
            settled = match.start() if match else end
            if not self.has_ended and settled >= end - marker.max_length:
                begun = marker.begun.search(self._window, max(self._at, end - marker.max_length))
                if begun and begun.start() <= settled:
                    match, settled = None, begun.start()
            self.advance(settled - self._at)
            if match or self.has_ended:
                return match
            yield
