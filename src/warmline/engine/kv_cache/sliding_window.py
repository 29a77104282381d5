"""The KV cache group of layers that read only the last few positions."""

import math
from dataclasses import dataclass

from warmline.engine.kv_cache.block_store import BlockStore
from warmline.engine.kv_cache.group import KVCacheGroup
from warmline.engine.kv_cache.spec import WindowSpec
from warmline.engine.sequence import Sequence
from warmline.engine.step import BLOCK_TOKENS


@dataclass(slots=True)
class _Reservation:
    blocks: int = 0  # the guaranteed number, or what the sequence holds if a step needs more
    first_held: int = 0  # entries of its table before this one have left the window, and are stale


class SlidingWindowGroup(KVCacheGroup):
    """A sequence holds only the blocks inside its window, and releases the rest as it goes.

    It can resume after any block whose whole window is still cached, in memory or on disk.
    """

    def __init__(
        self, store: BlockStore, enable_prefix_caching: bool, spec: WindowSpec, chunk_tokens: int
    ) -> None:
        super().__init__(store, enable_prefix_caching)
        self.spec, self._prefill_blocks = spec, spec.prefill_blocks(chunk_tokens)
        self._reservations: dict[Sequence, _Reservation] = {}  # of the running sequences
        self._reserved = 0  # their sum

    def admit(self, sequence: Sequence) -> bool:
        needed = self.spec.reserved_blocks(sequence.max_length) + self._prefill_blocks
        if self._reservations and self._reserved + needed > self.pool.size:
            return False
        self._reservations[sequence] = _Reservation()
        self._reserve(sequence, 0)
        return True

    def allocate(self, sequence: Sequence, positions: int) -> int:
        table, held = self.table(sequence), len(self._held(sequence))
        most = self._reservations[sequence].blocks + self.pool.size - self._reserved
        while len(table) * BLOCK_TOKENS < positions:
            if self._may_overwrite(sequence, len(table) - 1):
                table.append(table[-1])
            elif held < most:
                table.append(self.pool.allocate())
                held += 1
            else:
                break
        self._reserve(sequence, held)
        return min(positions, len(table) * BLOCK_TOKENS)

    def longest_hit(self, sequence: Sequence, first: int, last: int, on_disk: bool) -> int:
        """Searches backwards for a whole window of cached blocks."""
        end = index = last
        while end > first and index > max(0, end - self.spec.window_blocks):
            index -= 1
            end = end if self.store.has(self.key(sequence, index), on_disk) else index
        return max(end, first)

    def skip(self, sequence: Sequence) -> None:
        self.pool.release(self._held(sequence))
        del self.table(sequence)[:]
        self._reservations[sequence].first_held = 0

    def resume(self, sequence: Sequence) -> bool:
        if table := self.table(sequence):  # then its cursor has not jumped
            return True
        end = sequence.computed // BLOCK_TOKENS
        first = self._reservations[sequence].first_held = max(0, end - self.spec.window_blocks)
        keys = [self.key(sequence, index) for index in range(first, end)]
        shared = [*map(self.pool.share, keys)]  # all first, so that none is evicted for another
        table.extend([0] * first)
        table.extend(self.pool.allocate() if block is None else block for block in shared)
        self.store.mark_used(keys, sequence.owner)
        blocks = zip(keys, shared, table[first:], strict=True)
        if all(found is not None or self.store.load(key, block) for key, found, block in blocks):
            return True
        self.skip(sequence)
        return False

    def commit(self, sequence: Sequence, filled: range) -> None:
        """Releases the blocks that have left the window, and those allocated for unused drafts."""
        self._cache(sequence, [index for index in filled if self._is_cacheable(sequence, index)])
        before = self._held(sequence)
        del self.table(sequence)[math.ceil(sequence.computed / BLOCK_TOKENS) :]
        self._reservations[sequence].first_held = max(0, filled.stop - self.spec.window_blocks)
        after = set(self._held(sequence))
        self.pool.release([block for block in reversed(before) if block not in after])
        self._reserve(sequence, 0)

    def free(self, sequence: Sequence) -> None:
        """Caches its last full block, after which the conversation's next turn can resume."""
        if sequence not in self._reservations:
            return
        table, last = self.table(sequence), sequence.computed // BLOCK_TOKENS - 1
        is_intact = 0 <= last < len(table) and table[last] not in table[last + 1 :]
        if is_intact and not self.pool.find(self.key(sequence, last)):
            self._cache(sequence, [last])
        self.skip(sequence)
        self._reserved -= self._reservations.pop(sequence).blocks

    def _held(self, sequence: Sequence) -> list[int]:
        return [*dict.fromkeys(self.table(sequence)[self._reservations[sequence].first_held :])]

    def _reserve(self, sequence: Sequence, held: int) -> None:
        reservation = self._reservations[sequence]
        blocks = max(held, self.spec.reserved_blocks(sequence.max_length))
        self._reserved += blocks - reservation.blocks
        reservation.blocks = blocks

    def _is_cacheable(self, sequence: Sequence, index: int) -> bool:
        """Whether block `index` enters the prefix cache once it is full."""
        return True

    def _may_overwrite(self, sequence: Sequence, index: int) -> bool:
        """Whether the block after `index` may use the same memory."""
        return False
