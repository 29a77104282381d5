"""Where each layer's state lies in a KV cache block."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from warmline.backends.arena import CACHE_LINE, Layout
from warmline.engine.step import BLOCK_TOKENS
from warmline.program.ops import CacheGroup, State
from warmline.program.program import Program


class ByteRange(NamedTuple):
    """Some bytes of a rank's block, and their place in the block of an unsharded model."""

    own: slice
    whole: slice


class BlockLayout:
    """A block holds the state of each layer of its group, head after head.

    A full-attention block also holds the hidden states that the programs store for a draft head.
    """

    def __init__(
        self,
        programs: Sequence[Program],
        group: CacheGroup,
        head_bytes: Callable[[State], int],
        store_element: int,
    ) -> None:
        layout, self._skipped = Layout[int | str](), dict[int | str, int]()
        is_full = group is CacheGroup.FULL
        for program in programs:
            for layer, state in program.states.items():
                if state.group is group:
                    layout.add(layer, (state.heads * head_bytes(state),), "u1")
                    self._skipped[layer] = state.first_head * head_bytes(state)
            for store, width in program.stores.items() if is_full else ():
                layout.add(store, (BLOCK_TOKENS * width * store_element,), "u1")
        self.spans = layout.spans()  # by a layer's number, or a store's name
        # Prefixes are looked up by full-attention blocks, so even a model with none has small ones.
        self.size = max(layout.size, CACHE_LINE * is_full)

    def byte_ranges(self, whole: "BlockLayout") -> list[ByteRange]:
        starts = {key: span.start + self._skipped.get(key, 0) for key, span in whole.spans.items()}
        return [
            ByteRange(span, slice(starts[key], starts[key] + span.stop - span.start))
            for key, span in self.spans.items()
        ]


def block_bytes(layouts: Sequence[Sequence[BlockLayout]]) -> tuple[int, ...]:
    """By group, given the target's layouts and then any drafter's.

    A drafter has a block beside each of the target's full-attention blocks.
    """
    target, *drafters = layouts
    drafted = sum(drafter[CacheGroup.FULL].size for drafter in drafters)
    return tuple(target[group].size + drafted * (group is CacheGroup.FULL) for group in CacheGroup)
