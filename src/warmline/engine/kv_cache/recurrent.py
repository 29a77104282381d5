"""The KV cache group of recurrent layers: linear attention, and the convolutions beside it."""

from warmline.engine.kv_cache.sliding_window import SlidingWindowGroup
from warmline.engine.sequence import Sequence
from warmline.engine.step import BLOCK_TOKENS

SNAPSHOT_BLOCKS = 64  # between snapshots of a long prompt
# A template that drops old reasoning changes the prompt this near its end, in the next turn.
GENERATION_PROMPT_TOKENS = 12


class RecurrentGroup(SlidingWindowGroup):
    """A block holds the whole state, so the window is one block, but a block is tens of megabytes.

    So prefill overwrites one block in place, and only a few are cached, as snapshots.
    """

    def _is_cacheable(self, sequence: Sequence, index: int) -> bool:
        length = sequence.settings.prompt_length
        ends = [(length - short) // BLOCK_TOKENS for short in (1, GENERATION_PROMPT_TOKENS)]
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
