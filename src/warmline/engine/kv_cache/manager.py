"""Gives sequences blocks, and moves their cursors over what was computed before."""

import math
import time

from warmline.engine.kv_cache.block_store import BlockStore
from warmline.engine.kv_cache.groups import PassingBlocks
from warmline.engine.sequence import Sequence
from warmline.engine.step import BLOCK_TOKENS


class Cache:
    def __init__(self, lasting: BlockStore, passing: PassingBlocks, keeps: bool) -> None:
        """Unless it `keeps` blocks, nothing is reused."""
        self.pool, self.passing = lasting.pool, passing
        self._lasting, self._keeps = lasting, keeps

    def admit(self, sequence: Sequence) -> bool:
        """Only with room for all of its tokens."""
        if not self.passing.admit(sequence):
            return False
        cached_before = sequence.cached_tokens
        self._aim(sequence)
        while sequence.computed < sequence.aim and self._share_block(sequence):
            pass
        if not (has_room := self.grow(sequence, len(sequence.tokens))):
            sequence.cached_tokens = cached_before
            self.release(sequence)
        return has_room

    def grow(self, sequence: Sequence, positions: int) -> bool:
        missing = math.ceil(positions / BLOCK_TOKENS) - len(sequence.blocks)
        if missing > self.pool.available:
            return False
        sequence.blocks.extend(self.pool.allocate() for _ in range(missing))
        return True

    def reserve(self, sequence: Sequence, positions: int) -> int:
        """Up to that many, from the blocks that are to spare. Returns how many."""
        positions = min(positions, (len(sequence.blocks) + self.pool.available) * BLOCK_TOKENS)
        self.grow(sequence, positions)
        return self.passing.extend(sequence, positions)

    def catch_up(self, sequence: Sequence, deadline: float) -> bool:
        """Skips what is in memory or on disk. False if time ran out, and there is more."""
        if sequence.computed >= sequence.aim:
            self._aim(sequence)
        while sequence.computed < sequence.aim:
            if self._share_block(sequence):
                continue
            if not self._restore_block(sequence):
                sequence.aim = sequence.computed
            elif time.monotonic() > deadline:
                return False
        return True

    def resume(self, sequence: Sequence) -> bool:
        """False if a passing block was evicted or damaged after all. It must then start over."""
        if not (is_whole := self.passing.resume(sequence)):
            self.passing.drop(sequence)
            sequence.reuse_limit, sequence.cached_tokens = sequence.computed - 1, 0
        return is_whole

    def awaited_key(self, sequence: Sequence) -> bytes | None:
        """Of a block that, if another sequence is about to compute it, is worth waiting for."""
        index, end = sequence.computed // BLOCK_TOKENS, sequence.reusable_blocks
        if not self._keeps or index >= end:
            return None
        return sequence.key(end - 1 if self.passing.reach.is_recurrent else index)

    def commit(self, sequence: Sequence, full_before: int) -> None:
        filled = range(full_before, sequence.computed // BLOCK_TOKENS)
        if self._keeps and filled:
            self._lasting.publish(
                {sequence.key(i): sequence.blocks[i] for i in filled}, sequence.owner
            )
        self.passing.commit(sequence, filled)

    def retire(self, sequence: Sequence) -> None:
        if self._keeps:
            self._lasting.mark_used(sequence.keys(), sequence.owner)
        self.release(sequence)

    def release(self, sequence: Sequence) -> None:
        self.passing.release(sequence)
        self.pool.release(sequence.blocks)
        del sequence.blocks[:]
        sequence.computed = sequence.aim = 0

    def forget(self) -> None:
        self.pool.forget()
        self.passing.tier.pool.forget()

    def _aim(self, sequence: Sequence) -> None:
        """Finds the furthest position at which every kind of state is at hand."""
        first = last = sequence.computed // BLOCK_TOKENS
        while (
            self._keeps
            and last < sequence.reusable_blocks
            and self._lasting.has(sequence.key(last))
        ):
            last += 1
        sequence.branch = max(sequence.branch, last if last > first else 0)
        sequence.aim = self.passing.last_stop(sequence, first, last) * BLOCK_TOKENS

    def _share_block(self, sequence: Sequence) -> bool:
        index = sequence.computed // BLOCK_TOKENS
        if (block := self.pool.share(sequence.key(index))) is None:
            return False
        if index < len(sequence.blocks):
            self.pool.release([sequence.blocks[index]])
            sequence.blocks[index] = block
        else:
            sequence.blocks.append(block)
        self._skip_block(sequence)
        return True

    def _restore_block(self, sequence: Sequence) -> bool:
        index = sequence.computed // BLOCK_TOKENS
        if is_there := self._lasting.restore(sequence.key(index), sequence.blocks[index]):
            self._skip_block(sequence)
        return is_there

    def _skip_block(self, sequence: Sequence) -> None:
        self.passing.drop(sequence)
        sequence.skip_block()
