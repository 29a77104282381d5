"""Where a message ends: at its line's end, or at the triple quotes that close it."""

from collections.abc import Iterable, Iterator

QUOTES = '"""'
_OPENERS = (QUOTES, f"/system {QUOTES}", f"/set system {QUOTES}")


def is_open_block(text: str) -> bool:
    return text.startswith(_OPENERS) and text.count(QUOTES) == 1


def unquoted(text: str) -> str:
    if text.startswith(QUOTES) and text.endswith(QUOTES) and text.count(QUOTES) == 2:
        return text[len(QUOTES) : -len(QUOTES)].strip("\n")
    return text[1:] if text.startswith("//") and text[2:3].isalpha() else text


def from_lines(lines: Iterable[str]) -> Iterator[str]:
    """A message for each line of a script, or for each block. The input's end closes a block."""
    remaining = (line.removeprefix("\ufeff") for line in lines)
    for line in remaining:
        block = [line]
        if is_open_block(line):
            while QUOTES not in (line := next(remaining, QUOTES)):
                block.append(line)
            block.append(line)
        yield "".join(block).strip()
