"""Passing blocks for a recurrent draft model, which keeps no snapshots."""

from array import array

from warmline.engine.sequence import Sequence

DRAFT_STATE_BUFFERS = (
    4  # sequences that it drafts for at once; more leave no time to spare for guesses
)


class DraftStateBuffers:
    """Each of a few sequences goes round and round blocks of its own."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._holders: list[Sequence | None] = [None] * DRAFT_STATE_BUFFERS

    def has(self, sequence: Sequence) -> bool:
        return sequence in self._holders

    def take(self, sequence: Sequence) -> bool:
        """False if running sequences hold them all."""
        free = [i for i, holder in enumerate(self._holders) if not (holder and holder.blocks)]
        if free and not self.has(sequence):
            self._holders[free[0]] = sequence
        return self.has(sequence)

    def table(self, sequence: Sequence) -> "array[int]":
        first = self._holders.index(sequence) * self._length
        return array("i", (first + index % self._length for index in range(len(sequence.blocks))))
