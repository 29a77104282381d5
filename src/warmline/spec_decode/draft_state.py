"""Ring buffers of blocks for a recurrent draft model's state, which is never cached."""

import math
from array import array

from warmline.engine.sequence import Sequence
from warmline.engine.step import BLOCK_TOKENS

DRAFT_STATE_BUFFERS = 4  # sequences that it drafts for at once; in larger batches drafts don't pay


def buffer_blocks(max_draft_tokens: int) -> int:
    """Room for a whole draft and the block before it, to which a rejection goes back."""
    return math.ceil(max_draft_tokens / BLOCK_TOKENS) + 2


class DraftStateBuffers:
    def __init__(self, blocks_each: int) -> None:
        self._blocks_each = blocks_each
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
        """A block table that cycles through the sequence's buffer."""
        size = self._blocks_each
        first = self._holders.index(sequence) * size
        return array("i", (first + index % size for index in range(len(sequence.blocks))))
