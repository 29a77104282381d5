"""The KV cache as tensors. A spare block, past the pool's last, takes padding rows' writes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from warmline.backends.blocks import BlockLayout
from warmline.engine.step import BLOCK_TOKENS
from warmline.program.ops import LatentState, PagedState, RecurrentState, State
from warmline.program.program import Program


def head_bytes(state: State, element: int) -> int:
    """Bytes per head and block. `element` is the size in bytes of the KV cache's dtype."""
    if isinstance(state, LatentState):
        return BLOCK_TOKENS * (state.head_size + state.rope_size) * element
    if isinstance(state, PagedState):
        return 2 * BLOCK_TOKENS * state.head_size * element
    if isinstance(state, RecurrentState):
        # The state matrix at the block's start, then each position's key, value, decay and beta.
        record = state.key_size + state.head_size + 2
        return 4 * (state.key_size * state.head_size + BLOCK_TOKENS * record)
    return 4 * BLOCK_TOKENS * state.head_size


class Caches:
    def __init__(
        self,
        programs: Sequence[Program],
        layouts: Sequence[BlockLayout],
        counts: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.blocks = [
            torch.zeros((count + 1, layout.size), dtype=torch.uint8, device=device)
            for count, layout in zip(counts, layouts, strict=True)
        ]
        states = {layer: state for program in programs for layer, state in program.states.items()}
        self.parts: dict[int | str, Tensor] = {
            key: _shaped(blocks[:, span], None if isinstance(key, str) else states[key], dtype)
            for blocks, layout in zip(self.blocks, layouts, strict=True)
            for key, span in layout.spans.items()
        }


def _shaped(part: Tensor, state: State | None, dtype: torch.dtype) -> Tensor:
    if state is None or isinstance(state, LatentState):
        return part.view(dtype).unflatten(1, (BLOCK_TOKENS, -1))
    if isinstance(state, PagedState):
        return part.view(dtype).unflatten(1, (state.heads, 2, BLOCK_TOKENS, -1))
    if isinstance(state, RecurrentState):
        return part.view(torch.float32).unflatten(1, (state.heads, -1))
    return part.view(torch.float32).unflatten(1, (state.heads, BLOCK_TOKENS, -1))
