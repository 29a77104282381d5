"""Turns a reply's tokens into text as they come, and finds stop strings in its answer."""

import codecs
from collections.abc import Collection, Sequence

from warmline.inputs.thinking import ThinkingFormat, ThoughtSplitter
from warmline.inputs.tokenizer import Tokenizer


class Detokenizer:
    """What `take` returns is final: whole characters, and no part of a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        skipped: Collection[int],
        thinking: ThinkingFormat | None = None,
    ) -> None:
        self.splitter = ThoughtSplitter(thinking or ThinkingFormat())
        self.answer_pieces: list[str] = []
        self._tokenizer = tokenizer
        self._stops = tuple(stops)
        self._longest_stop = max(map(len, stops), default=1)
        self._skipped = skipped
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._settled: list[str] = []
        self._recent = ""  # too short to hold a stop string, but one may begin in it

    @property
    def is_mid_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def push(self, token: int, may_stop: bool = True) -> str | None:
        """Returns the stop string that this token completes, having cut the text before it."""
        if token in self._skipped:
            return None
        old = len(self._recent)
        text = self._recent + self._answer_in(
            self._decoder.decode(self._tokenizer.token_bytes(token))
        )
        found = [
            (at + len(stop), at, stop)
            for stop in (self._stops if may_stop else ())
            if (at := text.find(stop, max(0, old - len(stop) + 1))) >= 0
        ]
        if found:
            _, at, stop = min(found)  # the first to end, however the text is cut into tokens
            self._recent = text[:at]
            self._decoder.reset()
            return stop
        self._settle(text, len(text) - self._longest_stop + 1)
        return None

    def take(self, final: bool) -> str:
        """The text since the last call."""
        text = self._recent + (
            self._answer_in(self._decoder.decode(b"", True), True) if final else ""
        )
        held = (at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops))
        self._settle(text, len(text) if final else next(held, len(text)))
        taken = "".join(self._settled)
        self._settled.clear()
        return taken

    def _answer_in(self, text: str, final: bool = False) -> str:
        """What comes before the answer is settled at once, since no stop string counts there."""
        answer = ""
        for kind, stretch in self.splitter.feed(text, final):
            if kind == "answer":
                answer = stretch
                self.answer_pieces.append(stretch)
            else:
                self._settled.append(stretch)
        return answer

    def _settle(self, text: str, length: int) -> None:
        length = max(0, length)
        self._settled.append(text[:length])
        self._recent = text[length:]
