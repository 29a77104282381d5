"""How many blocks a sequence needs in each KV cache group that reads only recent positions."""

import math
from dataclasses import dataclass

from warmline.engine.step import BLOCK_TOKENS
from warmline.program.ops import CacheGroup
from warmline.program.program import Program

LOOKAHEAD_BLOCKS = 2  # reserved for a running sequence beyond its window, for new tokens


@dataclass(frozen=True)
class WindowSpec:
    """The sliding-window group, or the recurrent group, whose window is the previous block."""

    group: CacheGroup
    window_blocks: int  # behind the cursor, that the group's layers read

    def reserved_blocks(self, max_length: int) -> int:
        """What a running sequence is guaranteed, so that it can always take another step."""
        return min(self.window_blocks, math.ceil(max_length / BLOCK_TOKENS)) + LOOKAHEAD_BLOCKS

    def prefill_blocks(self, tokens: int) -> int:
        """The further blocks that a prefill chunk needs. Recurrent state is updated in place."""
        return 1 if self.group is CacheGroup.RECURRENT else math.ceil(tokens / BLOCK_TOKENS)


def window_specs(program: Program) -> list[WindowSpec]:
    """One for each group that the model uses, besides full attention."""
    widest: dict[CacheGroup, int] = {}
    for state in program.states.values():
        if state.window:
            widest[state.group] = max(widest.get(state.group, 0), state.window)
    return [WindowSpec(group, math.ceil(widest[group] / BLOCK_TOKENS)) for group in sorted(widest)]
