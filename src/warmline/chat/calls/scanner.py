"""Finds the calls in a stretch of a reply, and passes the rest on as text.

A call is passed on once it is whole, since only then is it known to be one. What turns out not to
be a call is text up to where it went wrong, and scanning goes on from there.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from warmline.chat.calls.literals import Unreadable
from warmline.chat.calls.reader import ARGUMENT_KEYS, CallReader
from warmline.chat.calls.tool import Call, Tool
from warmline.inputs.call_format import (
    CallFormat,
    JsonEnvelope,
    LiteralArguments,
    TaggedArguments,
    trigger_of,
)
from warmline.inputs.markers import NAME, SPACE, TAG, Cursor, Parsing, marker

# How a call begins when a model leaves out its format's markup, and writes only JSON.
BARE_STARTS = tuple(f'{{"{key}"' for key in ("name", "type", *ARGUMENT_KEYS))
_FENCE = "```"
_MORE_JSON, _LOOKAHEAD = re.compile(r'"|\s*,\s*"'), 32
_PIECE = re.compile(rf"{TAG.pattern}|[^<\s]+|<")


class Offer(NamedTuple):
    """The calls that a reply may make."""

    format: CallFormat
    tools: Mapping[str, Tool]
    is_forced: bool = False  # by a grammar, so that there is no text
    max_calls: int | None = None

    @property
    def has_strict_tool(self) -> bool:
        return any(tool.is_strict for tool in self.tools.values())

    @property
    def needs_schemas(self) -> bool:
        """Whether reading a call consults its tool's schema."""
        return self.has_strict_tool or isinstance(self.format.arguments, TaggedArguments)


class CallScanner:
    def __init__(
        self,
        offer: Offer | None,
        send: Callable[[str | Call], None],
        *,
        is_thought: bool = False,
        dropped: tuple[str, ...] = (),
    ) -> None:
        """In a thought, only calls that end the reply count. `dropped` markup is left out."""
        self._offer, self._send, self._is_thought = offer, send, is_thought
        self._starts = _starts(offer.format) if offer else ()
        self._dropped = dropped
        self._cursor = Cursor()
        self._sent = 0  # characters that have been passed on, as text or as calls
        self._is_holding = False  # the text since then, which may be calls
        self._is_announced = False  # what is held began with a call's markup
        self._reader: CallReader | None = None  # of a call that counts even if it is cut
        self._is_complete = False  # no more text will come, though the cap may have cut it
        self._put_off: list[str] | None = None  # text, while a call waits for the reply's end
        self._tag_positions: list[list[int]] = []  # of those that open values, and that end them
        self._parser = self._parse()

    def feed(self, text: str) -> None:
        if self._put_off is not None:
            self._put_off.append(text)
            return
        self._cursor.feed(text)
        next(self._parser, None)
        if not self._is_holding:
            self._send_text()

    def finish(self) -> None:
        """The model has ended its turn."""
        self._cursor.has_ended = True
        self._complete()

    def cut(self) -> None:
        """The cap has ended the reply. Markup that it broke off is not text."""
        self._complete()
        if self._reader and (call := self._reader.cut_call()):
            self._send(call)
            return
        is_opened = marker(*self._starts, *self._dropped).has_opened(self._cursor.rest)
        is_markup = self._is_announced if self._is_holding else is_opened
        if self._is_thought or not (is_markup or (self._offer and self._offer.is_forced)):
            self.give_up()

    def give_up(self) -> None:
        """Whatever is held is text."""
        self._cursor.advance(len(self._cursor.rest))
        self._send_text()

    def _complete(self) -> None:
        text, self._put_off, self._is_complete = "".join(self._put_off or ()), None, True
        self.feed(text)

    def _parse(self) -> Parsing[None]:
        cursor = self._cursor
        if self._offer and not self._is_thought:
            yield from self._read_first_calls(self._offer)
        bare = BARE_STARTS if self._offer and not self._is_thought else ()
        while found := (yield from cursor.find(marker(*self._starts, *self._dropped, *bare))):
            self._send_text()
            if marker(*self._dropped).whole.fullmatch(found[0]):
                cursor.pass_over(found)
                self._sent = cursor.position
                if self._offer and (head := (yield from self._look_for_next(self._offer.format))):
                    yield from self._read_calls(self._offer, head, must_end=False)
                continue
            assert self._offer
            is_bare = bool(marker(*bare).whole.fullmatch(found[0]))
            # Bare JSON in the midst of text is likelier an example.
            must_end = self._is_thought or is_bare
            yield from self._read_calls(self._offer, None if is_bare else found, must_end)

    def _read_first_calls(self, offer: Offer) -> Parsing[None]:
        """At the start of an answer, a call needs no markup to set it apart from text."""
        cursor, format = self._cursor, offer.format
        unmarked = [opening for opening in format.openings if NAME in opening]
        if found := (yield from cursor.look(marker(*unmarked, *self._starts))):
            yield from self._read_calls(offer, found, must_end=False)
            return
        wrapped = [f"{before}{start}" for start in BARE_STARTS for before in ("", "[")]
        fences = (f"{_FENCE}json", _FENCE)
        if (yield from cursor.look(marker(*wrapped, *(f + w for f in fences for w in wrapped)))):
            self._is_holding = True
            is_fenced = yield from cursor.skip(marker(*fences))
            yield from self._read_calls(
                offer, None, must_end=False, fence=_FENCE if is_fenced else ""
            )

    def _read_calls(
        self, offer: Offer, head: re.Match[str] | None, must_end: bool, fence: str = ""
    ) -> Parsing[None]:
        """From a call's head, or with none from its JSON. `must_end` is that nothing may follow."""
        cursor, format = self._cursor, offer.format
        is_bare = head is None
        is_json = is_bare or isinstance(format.arguments, JsonEnvelope)
        self._is_holding = True
        self._is_announced = bool(head and marker(*self._starts).whole.fullmatch(head[0]))
        calls: list[Call] = []

        def settle() -> None:
            if not must_end:
                self._send_calls(calls)

        with suppress(Unreadable):
            while True:
                reader = CallReader(cursor, format, offer.tools)
                self._reader = None if must_end else reader
                if head:
                    cursor.pass_over(head)
                    name = head[head.lastindex] if head.lastindex else None
                    calls.append((yield from reader.read(name)))
                else:
                    calls.append((yield from reader.read_envelope(is_announced=not is_bare)))
                self._reader, self._is_announced = None, not must_end
                if not (must_end or offer.is_forced):
                    yield from self._check_end(offer, is_json)
                settle()
                if is_json and (yield from cursor.look(marker(",{", ";{"))):
                    yield from cursor.skip(marker(",", ";"))
                    head = None
                    continue
                yield from self._skip_pieces(f"] {format.tail}" if is_json else format.tail)
                settle()
                if not (head := (yield from self._look_for_next(format))):
                    if is_json and (yield from cursor.look(marker(*BARE_STARTS))):
                        continue
                    break
            yield from self._skip_pieces(f"{format.closer} {fence}")
            if must_end:
                yield from cursor.run(SPACE)
                must_end = bool((yield from cursor.peek()))
            settle()
        self._is_holding, self._reader = False, None

    def _check_end(self, offer: Offer, is_json: bool) -> Parsing[None]:
        """Part of a value may pass for the call's end. Only what follows shows that it was cut."""
        style = offer.format.arguments
        if is_json or not isinstance(style, TaggedArguments | LiteralArguments):
            is_cut = not _MORE_JSON.match(offer.format.tail) and (yield from self._json_goes_on())
        else:
            while not self._is_complete:
                self._put_off = []
                yield
            if isinstance(style, TaggedArguments):
                is_cut = self._ends_more_values(offer.format, style)
            else:
                is_cut = not self._is_at_boundary(offer)
        if is_cut:
            raise Unreadable

    def _json_goes_on(self) -> Parsing[bool]:
        """As it does after one brace too many, or after a quote that should have been escaped."""
        while True:
            ahead = self._cursor.ahead(_LOOKAHEAD)
            if self._is_complete or len(ahead) == _LOOKAHEAD or ahead.strip() not in ("", ","):
                return bool(_MORE_JSON.match(ahead))
            yield

    def _is_at_boundary(self, offer: Offer) -> bool:
        """With quotes unescaped, f(code="print("a")") seems to end after the a."""
        format, rest = offer.format, self._cursor.rest.lstrip()
        tail = format.tail.partition(format.end_of_arguments)[2]
        heads = [(format.separator or "") + head for head in format.heads]
        following = marker(tail, format.closer, *heads, *self._starts)
        if match := following.whole.match(rest):
            return not match.lastindex or match[match.lastindex].strip() in offer.tools
        return not rest or (not self._cursor.has_ended and bool(following.begun.match(rest)))

    def _ends_more_values(self, format: CallFormat, tags: TaggedArguments) -> bool:
        """After a value that quotes a whole call, the reply ends more values than it opens."""
        position = self._cursor.position
        self._tag_positions = self._tag_positions or [
            [position + tag.start() for tag in marker(*markups).whole.finditer(self._cursor.rest)]
            for markups in ((tags.string_opener, tags.value_opener), format.ends_of_value)
        ]
        opened, ended = (len(each) - bisect_left(each, position) for each in self._tag_positions)
        return ended > opened

    def _look_for_next(self, format: CallFormat) -> Parsing[re.Match[str] | None]:
        heads = [(format.separator or "") + head for head in format.heads if head.strip()]
        return (yield from self._cursor.look(marker(*heads, *self._starts)))

    def _skip_pieces(self, markup: str) -> Parsing[None]:
        """Each may be missing."""
        for piece in _PIECE.findall(markup):
            yield from self._cursor.skip(marker(piece))

    def _send_calls(self, calls: list[Call]) -> None:
        for call in calls:
            self._send(call)
        calls.clear()
        self._sent = self._cursor.position

    def _send_text(self) -> None:
        self._send(self._cursor.since(self._sent))
        self._sent = self._cursor.position


@lru_cache(maxsize=64)
def _starts(format: CallFormat) -> tuple[str, ...]:
    """Each way to begin calls in the midst of text. Models often leave out the outer tags."""
    starts: dict[str, None] = {}
    for opening in filter(trigger_of, format.openings):
        if isinstance(format.arguments, JsonEnvelope):
            opening = opening.rstrip("[ \n")
        inner = [tag.start() for tag in re.finditer("<", opening.partition(NAME)[0])]
        starts |= dict.fromkeys(opening[at:] for at in (0, *inner))
        starts |= dict.fromkeys(lead + opening for lead in format.leads if lead.strip())
    return tuple(starts)
