"""The sequences that wait to run, in an order that shares the batch fairly among callers."""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from warmline.engine.sequence import Sequence


class WaitingQueue:
    """A queue for each submission, which is all the prompts and choices of one caller's call.

    The submission with the fewest running sequences goes next, and of equals the oldest. So a small
    one gets the next free slot, and a large one is never left with none. Users take turns likewise.
    """

    def __init__(self) -> None:
        self._queues: dict[int, deque[Sequence]] = {}
        self._length = 0  # kept apart, so that other threads can read it

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Sequence]:
        return chain.from_iterable(self._queues.values())

    def append(self, sequence: Sequence) -> None:
        self._queues.setdefault(sequence.submission, deque()).append(sequence)
        self._length += 1

    def appendleft(self, sequence: Sequence) -> None:
        self._queues.setdefault(sequence.submission, deque()).appendleft(sequence)
        self._length += 1

    def remove(self, sequence: Sequence) -> None:
        queue = self._queues[sequence.submission]
        queue.remove(sequence)
        self._length -= 1
        if not queue:
            del self._queues[sequence.submission]

    def first(self, count: int, running: list[Sequence]) -> list[Sequence]:
        """In the order in which they would be admitted."""
        if not self._queues:
            return []
        shares = Counter(sequence.submission for sequence in running)
        by_user = defaultdict[str, list[Iterable[tuple[int, Sequence]]]](list)
        for submission, queue in sorted(self._queues.items()):
            by_user[queue[0].user].append(enumerate(queue, shares[submission]))
        users = Counter(sequence.user for sequence in running)
        lines = [enumerate(_merged(queues), users[user]) for user, queues in by_user.items()]
        return list(islice(_merged(lines), count))


def _merged(queues: Iterable[Iterable[tuple[int, Sequence]]]) -> Iterator[Sequence]:
    """By the share that each one's caller would have before it. Equals keep their order."""
    return (sequence for _, sequence in heapq.merge(*queues, key=lambda entry: entry[0]))
