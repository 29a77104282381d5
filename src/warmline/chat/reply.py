"""Reads a reply as it streams, and parts it into reasoning, text and tool calls."""

import secrets
import string
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

from warmline.chat.calls.scanner import CallScanner, Offer
from warmline.chat.calls.tool import Call
from warmline.inputs.thinking import ThinkingFormat, ThoughtSplitter

Kind = Literal["reasoning", "text", "call"]


@dataclass(eq=False)
class Part:
    """A stretch of reasoning or text, or one call, whose text is its arguments."""

    kind: Kind
    name: str = ""
    id: str = ""
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False  # a call that the cap ended, whose arguments are unterminated JSON

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Delta(NamedTuple):
    part: Part
    text: str
    is_first: bool


class Reply:
    """The parts are the same however the text is split. Whitespace between parts is dropped."""

    def __init__(
        self,
        thinking: ThinkingFormat,
        offer: Offer | None,
        is_continued: bool = False,
    ) -> None:
        """Surplus calls are left out. A continued reply keeps its first whitespace."""
        self.parts: list[Part] = []
        self.calls: list[Part] = []
        self._thinking, self._offer = thinking, offer
        self._splitter = ThoughtSplitter(thinking)
        self._thought = CallScanner(offer, partial(self._add, "reasoning"), is_thought=True)
        self._answer: CallScanner | None = None
        self._open: Part | None = None  # which more text of its kind would join
        self._space: list[str] = []  # held until it is known not to lie between parts
        self._keeps_first_space = is_continued or not thinking.is_begun
        self._deltas: list[Delta] = []

    def feed(self, text: str, finish_reason: str | None = None) -> list[Delta]:
        for kind, stretch in self._splitter.feed(text, final=finish_reason is not None):
            if kind == "thought":
                self._thought.feed(stretch)
            elif kind == "markup":
                self._keeps_first_space = False
            elif stretch:
                self._answer_scanner().feed(stretch)
        if finish_reason:
            last = self._answer or self._thought
            (last.cut if finish_reason == "length" else last.finish)()
            if self._answer and (self._open or not self.parts):
                self._extend("text", "")
        deltas, self._deltas = self._deltas, []
        return deltas

    def joined(self, kind: Kind) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    def message(self) -> dict[str, Any]:
        """In OpenAI's shape."""
        message: dict[str, Any] = {"role": "assistant", "content": self.joined("text")}
        if reasoning := self.joined("reasoning"):
            message["reasoning_content"] = reasoning
        if self.calls:
            message["tool_calls"] = [
                {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.text}}
                for c in self.calls
            ]
        return message

    def _answer_scanner(self) -> CallScanner:
        if not self._answer:
            self._thought.give_up()
            self._end_part()
            thinking = self._thinking
            framing = (*thinking.text_openers, *thinking.text_closers)
            dropped = framing if self._splitter.has_text_opener else ()
            self._answer = CallScanner(self._offer, partial(self._add, "text"), dropped=dropped)
        return self._answer

    def _add(self, kind: Kind, item: str | Call) -> None:
        if isinstance(item, Call):
            self._add_call(item)
            return
        if not (self._open or (self._keeps_first_space and not self.parts)):
            item = item.lstrip()
        may_end_part = self._offer or kind == "reasoning"
        if body := item.rstrip() if may_end_part else item:
            self._extend(kind, body)
        self._space.append(item[len(body) :])

    def _extend(self, kind: Kind, text: str) -> None:
        text, self._space = "".join(self._space) + text, []
        if not text:
            return
        is_first = self._open is None
        if self._open is None:
            self._open = Part(kind)
            self.parts.append(self._open)
        self._open.pieces.append(text)
        self._deltas.append(Delta(self._open, text, is_first))

    def _end_part(self) -> None:
        self._open, self._space = None, []

    def _add_call(self, call: Call) -> None:
        if self._offer and len(self.calls) == self._offer.max_calls:
            return
        self._end_part()
        # Mistral's templates accept only ids of nine letters and digits.
        id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        part = Part("call", call.name, id, [call.arguments], call.is_cut)
        self.parts.append(part)
        self.calls.append(part)
        self._deltas.append(Delta(part, call.arguments, is_first=True))
