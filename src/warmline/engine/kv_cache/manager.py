"""Gives sequences blocks in every KV cache group, and moves them past cached prefixes."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from warmline.engine.kv_cache.block_store import BlockStore
from warmline.engine.kv_cache.full_attention import FullAttentionGroup
from warmline.engine.kv_cache.group import KVCacheGroup
from warmline.engine.kv_cache.recurrent import RecurrentGroup
from warmline.engine.kv_cache.sliding_window import SlidingWindowGroup
from warmline.engine.kv_cache.spec import WindowSpec
from warmline.engine.sequence import Sequence
from warmline.engine.step import BLOCK_TOKENS
from warmline.program.ops import CacheGroup

_GROUPS = {CacheGroup.WINDOW: SlidingWindowGroup, CacheGroup.RECURRENT: RecurrentGroup}


@dataclass(frozen=True)
class KVCacheConfig:
    enable_prefix_caching: bool
    max_num_batched_tokens: int


class KVCacheManager:
    """Only `load_prefix` waits for the disk. The scheduler calls the rest."""

    def __init__(
        self,
        stores: Mapping[CacheGroup, BlockStore],
        specs: list[WindowSpec],
        config: KVCacheConfig,
    ) -> None:
        is_caching, chunk_tokens = config.enable_prefix_caching, config.max_num_batched_tokens
        # Every model has this group, whose chain of blocks says which prefixes have been seen.
        self.full = FullAttentionGroup(stores[CacheGroup.FULL], is_caching)
        self.groups: list[KVCacheGroup] = [
            self.full,
            *(_GROUPS[s.group](stores[s.group], is_caching, s, chunk_tokens) for s in specs),
        ]
        self._is_caching = is_caching
        self._is_recurrent = any(spec.group is CacheGroup.RECURRENT for spec in specs)

    def admit(self, sequence: Sequence) -> bool:
        """Shares the prefix that is in memory, and allocates the rest. False if it doesn't fit."""
        cached_before = sequence.cached_tokens
        if all(group.admit(sequence) for group in self.groups):
            self._find_hit(sequence, on_disk=False)
            while sequence.is_loading and self.full.share_next_block(sequence):
                self._skip_block(sequence)
            if self.allocate_all(sequence):
                return True
        sequence.cached_tokens = cached_before
        self.free(sequence)
        return False

    def allocate_all(self, sequence: Sequence) -> bool:
        """Full-attention blocks for all of its tokens; or none, if there are too few."""
        if fits := self.full.can_allocate(sequence, len(sequence.tokens)):
            self.full.allocate(sequence, len(sequence.tokens))
        return fits

    def allocate(self, sequence: Sequence, positions: int) -> int:
        """Blocks in every group for up to that many positions. Returns how many they cover."""
        for group in self.groups:
            positions = group.allocate(sequence, positions)
        return positions

    def load_prefix(self, sequence: Sequence, deadline: float) -> bool:
        """Moves its cursor over what is on disk, or was computed since it was admitted.

        At the deadline it is left `is_loading`, for the next call. Returns False if a block turned
        out to be evicted or damaged: the sequence must then be preempted, to try a shorter prefix.
        """
        if not (sequence.is_decoding or sequence.is_loading):
            self._find_hit(sequence, on_disk=True)
        while sequence.is_loading:
            if self.full.share_next_block(sequence):
                self._skip_block(sequence)
            elif self.full.load_next_block(sequence):
                self._skip_block(sequence)
                if sequence.is_loading and time.monotonic() > deadline:
                    return True
            else:
                sequence.hit_length = sequence.computed
        if all(group.resume(sequence) for group in self.groups):
            return True
        sequence.max_hit_length, sequence.cached_tokens = sequence.computed - 1, 0
        return False

    def next_needed_hash(self, sequence: Sequence) -> bytes | None:
        """Of the block to wait for, if another sequence is about to compute it."""
        index, end = sequence.computed // BLOCK_TOKENS, sequence.reusable_blocks
        if not self._is_caching or index >= end:
            return None
        # Recurrent state is cached only at snapshots, of which the prompt's end is sure to be one.
        return sequence.block_hash(end - 1 if self._is_recurrent else index)

    def commit(self, sequence: Sequence, computed_before: int) -> None:
        filled = range(computed_before // BLOCK_TOKENS, sequence.computed // BLOCK_TOKENS)
        for group in self.groups:
            group.commit(sequence, filled)

    def finish(self, sequence: Sequence) -> None:
        self.full.mark_used(sequence)
        self.free(sequence)

    def free(self, sequence: Sequence) -> None:
        for group in self.groups:
            group.free(sequence)
        sequence.computed = sequence.hit_length = 0

    def reset_prefix_cache(self) -> None:
        for group in self.groups:
            group.pool.reset_prefix_cache()

    def _find_hit(self, sequence: Sequence, on_disk: bool) -> None:
        """Sets `hit_length` to the furthest position at which every group can resume."""
        first = sequence.computed // BLOCK_TOKENS
        last = sequence.reusable_blocks if self._is_caching else first
        hit = self.full.longest_hit(sequence, first, last, on_disk)
        sequence.common_blocks = max(sequence.common_blocks, hit if hit > first else 0)
        # One group's shorter hit may be a place where another can't resume, so go round again.
        while hit != (shorter := self._shortest_hit(sequence, first, hit, on_disk)):
            hit = shorter
        sequence.hit_length = hit * BLOCK_TOKENS

    def _shortest_hit(self, sequence: Sequence, first: int, last: int, on_disk: bool) -> int:
        hits = (group.longest_hit(sequence, first, last, on_disk) for group in self.groups[1:])
        return min(hits, default=last)

    def _skip_block(self, sequence: Sequence) -> None:
        for group in self.groups:
            group.skip(sequence)
        sequence.skip_block()


class NoKVCache(KVCacheManager):
    """For a program that keeps no state: every sequence fits, and holds no blocks."""

    def admit(self, sequence: Sequence) -> bool:
        return True

    def allocate_all(self, sequence: Sequence) -> bool:
        return True

    def allocate(self, sequence: Sequence, positions: int) -> int:
        return positions

    def load_prefix(self, sequence: Sequence, deadline: float) -> bool:
        return True

    def commit(self, sequence: Sequence, computed_before: int) -> None:
        pass

    def finish(self, sequence: Sequence) -> None:
        pass
