"""Where each layer's state lies in a block."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from warmline.backends.arena import CACHE_LINE, Layout
from warmline.engine.step import BLOCK_TOKENS
from warmline.program.ops import State
from warmline.program.program import Program


class ByteRange(NamedTuple):
    """Bytes of a rank's block, and where they are in the block of a single rank."""

    own: slice
    whole: slice


class BlockLayout:
    """A block holds each layer's state, by number, head after head; and each store, by name."""

    def __init__(
        self,
        programs: Sequence[Program],
        is_passing: bool,
        head_bytes: Callable[[State], int],
        store_element: int,
    ) -> None:
        layout, self._skipped = Layout[int | str](), dict[int | str, int]()
        for program in programs:
            for layer, state in program.states.items():
                if bool(state.reach) == is_passing:
                    layout.add(layer, (state.heads * head_bytes(state),), "u1")
                    self._skipped[layer] = state.first_head * head_bytes(state)
            for store, width in () if is_passing else program.stores.items():
                layout.add(store, (BLOCK_TOKENS * width * store_element,), "u1")
        self.spans = layout.spans()
        # Lasting blocks name the prefixes, so there are some even where every layer has a window.
        self.size = layout.size if is_passing else max(layout.size, CACHE_LINE)

    def stretches(self, whole: "BlockLayout") -> list[ByteRange]:
        starts = {key: span.start + self._skipped.get(key, 0) for key, span in whole.spans.items()}
        return [
            ByteRange(span, slice(starts[key], starts[key] + span.stop - span.start))
            for key, span in self.spans.items()
        ]
