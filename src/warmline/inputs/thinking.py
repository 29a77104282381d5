"""How a model marks its thought, and where in a reply the answer begins.

The engine, for stop strings and the thinking budget, and the reply's parser use the same splitter.
"""

from dataclasses import dataclass, replace
from typing import Literal, Self

from warmline.inputs.markers import SPACE, Cursor, Parsing, marker

Stretch = tuple[Literal["thought", "markup", "answer"], str]


@dataclass(frozen=True)
class ThinkingFormat:
    """A reply is: opener, thought, closer; then one of `text_openers`, and the answer."""

    opener: str = ""
    closer: str = ""
    text_openers: tuple[str, ...] = ()
    text_closers: tuple[str, ...] = ()  # left out of an answer that one of `text_openers` began
    is_begun: bool = False  # the prompt has opened the thought

    @property
    def markups(self) -> tuple[str, ...]:
        return (self.opener, self.closer, *self.text_openers, *self.text_closers)

    def after(self, prompt: str, prefill: str = "") -> Self:
        """What is left for the reply to a prompt, which ends in the assistant's `prefill`."""
        opener, closer = self.opener.strip(), self.closer.strip()
        before = prompt.removesuffix(prefill).rstrip()
        was_opened = opener and (before.endswith(opener) or opener in prefill)
        if was_opened and closer not in prefill.rpartition(opener)[2]:
            return replace(self, is_begun=True)
        if prefill.strip():
            return replace(self, opener="", closer="", text_openers=())
        return replace(self, opener="", closer="") if before.endswith(closer) else self


class ThoughtSplitter:
    def __init__(self, format: ThinkingFormat) -> None:
        self.is_thinking = format.is_begun
        self.is_in_answer = not (format.closer or format.text_openers)
        self.has_text_opener = False
        self._format = format
        self._cursor = Cursor()
        self._stretches: list[Stretch] = []
        self._sent = 0  # characters
        self._parser = self._parse()

    @property
    def rest_of_closer(self) -> str:
        """What would end the thought from here."""
        begun, closer = self._cursor.rest, self._format.closer
        return closer.strip().removeprefix(begun) if begun else closer.rstrip()

    def feed(self, text: str, final: bool = False) -> list[Stretch]:
        """The stretches that are now certain. Together they are the whole text."""
        if self.is_in_answer:
            return [("answer", text)]
        cursor = self._cursor
        cursor.feed(text)
        next(self._parser, None)
        self._send()
        if final and not self.is_in_answer:
            if marker(*self._format.markups).has_opened(cursor.rest):  # it ends in mid-markup
                self.is_thinking = False
                cursor.advance(len(cursor.rest))
            cursor.has_ended = True
            next(self._parser, None)
        stretches, self._stretches = self._stretches, []
        return stretches

    def _parse(self) -> Parsing[None]:
        cursor, format = self._cursor, self._format
        if not self.is_thinking:  # some models skip the thought by writing only its end
            yield from cursor.skip(marker(format.closer))
        while self.is_thinking or (yield from cursor.skip(marker(format.opener))):
            self._send()
            self.is_thinking = True
            closer = yield from cursor.find(marker(format.closer))
            self._send()
            self.is_thinking = False
            if closer:
                cursor.pass_over(closer)
                yield from cursor.run(SPACE)
        self.has_text_opener = bool((yield from cursor.skip(marker(*format.text_openers))))
        self._send()
        self.is_in_answer = True
        self._stretches.append(("answer", cursor.rest))

    def _send(self) -> None:
        if text := self._cursor.since(self._sent):
            self._stretches.append(("thought" if self.is_thinking else "markup", text))
            self._sent = self._cursor.position
