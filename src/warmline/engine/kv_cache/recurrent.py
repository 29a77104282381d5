"""The KV cache group of recurrent layers: linear attention, and the convolutions beside it."""

from warmline.engine.kv_cache.sliding_window import SlidingWindowGroup
from warmline.engine.sequence import Sequence
from warmline.engine.step import BLOCK_TOKENS

SNAPSHOT_BLOCKS = 64  # between snapshots of a long prompt


class RecurrentGroup(SlidingWindowGroup):
    """A block holds the whole state, so the window is one block, but a block is tens of megabytes.

    So prefill overwrites one block in place, and only a few are cached, as snapshots.
    """

    def free(self, sequence: Sequence) -> None:
        """Refreshes snapshots that it resumed beyond, or a long tool loop would evict them."""
        super().free(sequence)
        ends = [position // BLOCK_TOKENS for position in sequence.snapshot_positions]
        keys = [self.key(sequence, end - 1) for end in ends if end]
        self.pool.release([block for block in map(self.pool.share, keys) if block is not None])

    def _is_cacheable(self, sequence: Sequence, index: int) -> bool:
        last = sequence.settings.prompt_length - 1
        # A plain prompt names no positions. Its caller may have applied a template that rewrites
        # the prompt's end in the next turn, so the block before the last is kept too.
        positions = sequence.snapshot_positions or (last - BLOCK_TOKENS,)
        ends = [position // BLOCK_TOKENS for position in (*positions, last)]
        return self._enable_prefix_caching and (
            index + 1 in (*ends, sequence.common_blocks) or (index + 1) % SNAPSHOT_BLOCKS == 0
        )

    def _may_overwrite(self, sequence: Sequence, index: int) -> bool:
        """The next block must hold no draft token, whose rejection would need this state again."""
        return (
            0 <= index <= len(sequence.tokens) // BLOCK_TOKENS - 2
            and not self._is_cacheable(sequence, index)
            and not self.pool.is_cached(self.table(sequence)[index])
        )
