"""Shows a reply as Markdown while it grows.

A terminal can redraw only what is on screen. So each finished block is printed once, and only the
last, unfinished one is redrawn.
"""

import re
import time
from typing import Self

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import SegmentLines
from rich.text import Text

from warmline.chat.reply import Delta

REDRAW_SECONDS = 0.1

# A model could otherwise write the terminal's own escape sequences.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# Without HTML, which rich would leave out and not show as text.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])


class MarkdownView:
    def __init__(self) -> None:
        self._console, self._text, self._is_thought = Console(), "", False
        # rich's own thread would race with `_print`, and erase lines of the turns above.
        self._live = Live(self, console=self._console, auto_refresh=False, transient=True)
        self._next_redraw = 0.0

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._print(len(self._text))
        self._live.stop()

    def add(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            if self._is_thought != (delta.part.kind == "reasoning"):
                self._print(len(self._text))
                self._is_thought = not self._is_thought
            self._text += _CONTROLS.sub("", delta.text)
            if "\n" in delta.text:
                self._print(_last_block_start(self._text))
        if self._text and time.monotonic() >= self._next_redraw:
            self._live.refresh()
            self._next_redraw = time.monotonic() + REDRAW_SECONDS

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        lines = console.render_lines(self._rendered(self._text), options, pad=False)
        yield SegmentLines(lines[2 - console.height :], new_lines=True)

    def _print(self, end: int) -> None:
        finished, self._text = self._text[:end], self._text[end:]
        if finished.strip():
            self._console.print(self._rendered(finished), "")

    def _rendered(self, text: str) -> Markdown | Text:
        if self._is_thought:
            return Text(text.strip(), style="dim italic")
        markdown = Markdown("", code_theme="ansi_dark", hyperlinks=False)
        markdown.parsed = _PARSER.parse(text)
        for token in markdown.parsed:
            for child in token.children or ():
                if child.type == "softbreak":  # as in a poem, or an address
                    child.type = "hardbreak"
        return markdown


def _last_block_start(text: str) -> int:
    """Counting only a block after a blank line, which nothing can join to the one before it."""
    lines = text.split("\n")
    starts = [token.map[0] for token in _PARSER.parse(text) if token.level == 0 and token.map]
    # The last line may yet turn out to be the next item of a list.
    settled = [start for start in starts if 0 < start < len(lines) - 1 and not lines[start - 1]]
    return sum(len(line) + 1 for line in lines[: max(settled, default=0)])
