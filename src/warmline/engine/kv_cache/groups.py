"""Blocks of the state that is read only a short way back: windows, and recurrent layers.

A sequence holds those within reach of its cursor, and can resume at any block's end where those
within reach were kept. A window's blocks are all kept. A recurrent layer's block is as large as
thousands of keys and needs no other, so only a few are kept, as snapshots, and a prompt overwrites
the rest in place.
"""

import math
from dataclasses import dataclass
from typing import Self

from warmline.engine.kv_cache.block_store import BlockStore
from warmline.engine.sequence import Sequence
from warmline.engine.step import BLOCK_TOKENS
from warmline.program.ops import PagedState
from warmline.program.program import Program

AHEAD = 2  # blocks that a running sequence is sure of, beyond its reach
SNAPSHOT_BLOCKS = 64  # between snapshots of a long prompt
# A template that drops old reasoning changes the prompt this near its end, in the next turn.
GENERATION_PROMPT_TOKENS = 12


@dataclass(frozen=True)
class Reach:
    blocks: int = 0  # 0 if no state is passing
    is_recurrent: bool = False

    @classmethod
    def of(cls, program: Program) -> Self:
        passing = [state for state in program.states.values() if state.reach]
        blocks = math.ceil(max((state.reach or 0 for state in passing), default=0) / BLOCK_TOKENS)
        return cls(blocks, bool(passing) and not any(isinstance(s, PagedState) for s in passing))

    def share(self, length: int) -> int:
        """The blocks that a sequence of up to this length is sure of."""
        return min(self.blocks, math.ceil(length / BLOCK_TOKENS)) + AHEAD if self.blocks else 0

    def spare(self, rows: int) -> int:
        """The further blocks with which a step can read this much of a prompt."""
        return 1 if self.is_recurrent else math.ceil(rows / BLOCK_TOKENS) * bool(self.blocks)


class PassingBlocks:
    def __init__(self, tier: BlockStore, reach: Reach, rows: int, keeps: bool) -> None:
        self.tier, self.reach, self._keeps = tier, reach, keeps
        self._spare = reach.spare(rows)
        self._claims: dict[Sequence, int] = {}  # of the running: their share, or more for a step
        self._claimed = 0

    def admit(self, sequence: Sequence) -> bool:
        share = self.reach.share(sequence.max_length)
        if self._claims and self._claimed + share + self._spare > self.tier.pool.size:
            return False
        self._claim(sequence, 0)
        return True

    def extend(self, sequence: Sequence, positions: int) -> int:
        """Gives it blocks for up to that many positions, and returns how many."""
        if not self.reach.blocks:
            return positions
        table, pool = sequence.passing_blocks, self.tier.pool
        held = len(self._held(sequence))
        most = self._claims[sequence] + pool.size - self._claimed
        while len(table) * BLOCK_TOKENS < positions:
            if self._may_overwrite(sequence, len(table) - 1):
                table.append(table[-1])
            elif held < most:
                table.append(pool.allocate())
                held += 1
            else:
                break
        self._claim(sequence, held)
        return min(positions, len(table) * BLOCK_TOKENS)

    def commit(self, sequence: Sequence, filled: range) -> None:
        """After its cursor has moved: lets go of what is out of reach, behind and ahead."""
        if not self.reach.blocks:
            return
        self._publish(sequence, [index for index in filled if self._is_kept(sequence, index)])
        table, before = sequence.passing_blocks, self._held(sequence)
        del table[math.ceil(sequence.computed / BLOCK_TOKENS) :]
        sequence.first_passing = max(0, filled.stop - self.reach.blocks)
        after = set(self._held(sequence))
        self.tier.pool.release([block for block in reversed(before) if block not in after])
        self._claim(sequence, 0)

    def last_stop(self, sequence: Sequence, first: int, last: int) -> int:
        """The most blocks, up to `last`, that it could resume after; or else `first`."""
        end = index = last
        while end > first and index > max(0, end - self.reach.blocks):
            index -= 1
            end = end if self.tier.has(_key(sequence, index)) else index
        return max(end, first)

    def resume(self, sequence: Sequence) -> bool:
        """Fetches what is within reach of a cursor that has jumped. False if any is gone."""
        table, pool = sequence.passing_blocks, self.tier.pool
        if table or not self.reach.blocks:
            return True
        end = sequence.computed // BLOCK_TOKENS
        sequence.first_passing = max(0, end - self.reach.blocks)
        table.extend([0] * sequence.first_passing)
        keys = [_key(sequence, index) for index in range(sequence.first_passing, end)]
        shared = [*map(pool.share, keys)]  # all first, so that none is evicted for another
        table.extend(pool.allocate() if block is None else block for block in shared)
        blocks = zip(keys, shared, table[sequence.first_passing :], strict=True)
        self.tier.mark_used(keys, sequence.owner)
        return all(
            found is not None or self.tier.restore(key, block) for key, found, block in blocks
        )

    def drop(self, sequence: Sequence) -> None:
        self.tier.pool.release(self._held(sequence))
        del sequence.passing_blocks[:]
        sequence.first_passing = 0

    def release(self, sequence: Sequence) -> None:
        """Keeps its last full block, for the next turn."""
        table, last = sequence.passing_blocks, sequence.computed // BLOCK_TOKENS - 1
        is_whole = 0 <= last < len(table) and table[last] not in table[last + 1 :]
        if is_whole and not self.tier.pool.find(_key(sequence, last)):
            self._publish(sequence, [last])
        self.drop(sequence)
        self._claimed -= self._claims.pop(sequence, 0)

    def _held(self, sequence: Sequence) -> list[int]:
        return [*dict.fromkeys(sequence.passing_blocks[sequence.first_passing :])]

    def _claim(self, sequence: Sequence, held: int) -> None:
        claim = max(held, self.reach.share(sequence.max_length))
        self._claimed += claim - self._claims.get(sequence, 0)
        self._claims[sequence] = claim

    def _is_kept(self, sequence: Sequence, index: int) -> bool:
        length = sequence.settings.prompt_length
        ends = [(length - short) // BLOCK_TOKENS for short in (1, GENERATION_PROMPT_TOKENS)]
        is_snapshot = index + 1 in (*ends, sequence.branch) or (index + 1) % SNAPSHOT_BLOCKS == 0
        return self._keeps and (is_snapshot or not self.reach.is_recurrent)

    def _may_overwrite(self, sequence: Sequence, index: int) -> bool:
        """The next block must be all known tokens, so that nothing goes back to this one."""
        return (
            self.reach.is_recurrent
            and 0 <= index <= len(sequence.tokens) // BLOCK_TOKENS - 2
            and not self._is_kept(sequence, index)
            and not self.tier.pool.is_published(sequence.passing_blocks[index])
        )

    def _publish(self, sequence: Sequence, indices: list[int]) -> None:
        if self._keeps:
            table = sequence.passing_blocks
            self.tier.publish({_key(sequence, i): table[i] for i in indices}, sequence.owner)


def _key(sequence: Sequence, index: int) -> bytes:
    """Not the lasting block's, since the two share the disk."""
    return sequence.key(index)[::-1]
