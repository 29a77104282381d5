"""The KV cache group of layers that read every earlier position."""

import math

from warmline.engine.kv_cache.group import KVCacheGroup
from warmline.engine.sequence import Sequence
from warmline.engine.step import BLOCK_TOKENS


class FullAttentionGroup(KVCacheGroup):
    """A sequence holds a block for each 16 of its positions, and every full one is cached."""

    def admit(self, sequence: Sequence) -> bool:
        return True  # nothing is reserved: when the pool runs out, the scheduler preempts

    def can_allocate(self, sequence: Sequence, positions: int) -> bool:
        return positions <= self._capacity(sequence)

    def allocate(self, sequence: Sequence, positions: int) -> int:
        table, positions = self.table(sequence), min(positions, self._capacity(sequence))
        missing = math.ceil(positions / BLOCK_TOKENS) - len(table)
        table.extend(self.pool.allocate() for _ in range(missing))
        return positions

    def longest_hit(self, sequence: Sequence, first: int, last: int, on_disk: bool) -> int:
        misses = (
            i for i in range(first, last) if not self.store.has(self.key(sequence, i), on_disk)
        )
        return next(misses, max(first, last))

    def share_next_block(self, sequence: Sequence) -> bool:
        """Points its table at the cached block for its cursor. False if none is in memory."""
        table, index = self.table(sequence), sequence.computed // BLOCK_TOKENS
        if (block := self.pool.share(self.key(sequence, index))) is None:
            return False
        if index < len(table):
            self.pool.release([table[index]])
            table[index] = block
        else:
            table.append(block)
        return True

    def load_next_block(self, sequence: Sequence) -> bool:
        """Fills its own block at its cursor from disk. False on a miss."""
        index = sequence.computed // BLOCK_TOKENS
        return self.store.load(self.key(sequence, index), self.table(sequence)[index])

    def skip(self, sequence: Sequence) -> None:
        """It keeps every block, including those that it jumps over."""

    def resume(self, sequence: Sequence) -> bool:
        return True

    def commit(self, sequence: Sequence, filled: range) -> None:
        self._cache(sequence, filled)

    def mark_used(self, sequence: Sequence) -> None:
        """Makes its prefix the last to be evicted from disk, and records who owns it there."""
        if self._enable_prefix_caching:
            full = range(sequence.computed // BLOCK_TOKENS)
            self.store.mark_used([self.key(sequence, index) for index in full], sequence.owner)

    def free(self, sequence: Sequence) -> None:
        self.pool.release(self.table(sequence))
        del self.table(sequence)[:]

    def _capacity(self, sequence: Sequence) -> int:
        return (len(self.table(sequence)) + self.pool.available) * BLOCK_TOKENS
