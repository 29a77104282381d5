"""Which turns to leave out, once a conversation has outgrown the context."""

from bisect import bisect_left
from collections.abc import Callable, Iterator

from warmline.chat.formats.format import Messages


def drop_oldest_turns(
    messages: Messages, stride: int, fits: Callable[[Messages], bool]
) -> Messages:
    """The system message and the latest turns that fit, or the last turn if none do.

    Cuts are tried about `stride` characters apart, counted from the start. So a cut stays where it
    is for several turns, and the cache stays valid for as long.
    """
    kept = next((i for i, m in enumerate(messages) if m["role"] not in ("system", "developer")), 0)
    starts = list(_turn_starts(messages, kept))
    coarse = {characters // stride: index for index, characters in reversed(starts)}
    cuts = sorted({kept, *coarse.values()})
    cuts += [index for index, _ in starts if index > cuts[-1]]
    first = bisect_left(cuts[:-1], True, key=lambda cut: fits(messages[:kept] + messages[cut:]))
    return messages[:kept] + messages[cuts[first] :]


def _turn_starts(messages: Messages, first: int) -> Iterator[tuple[int, int]]:
    """The index of each user's message, and the characters before it."""
    characters = 0
    for index in range(first, len(messages)):
        if messages[index]["role"] == "user":
            yield index, characters
        characters += len(messages[index]["content"]) + 16  # about what a template adds
