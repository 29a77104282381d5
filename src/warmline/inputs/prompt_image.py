"""An image's place in a prompt: the tokens whose embeddings a vision tower supplies."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from warmline.program.vision import Tile


@dataclass(frozen=True, eq=False)
class PromptImage:
    digest: bytes  # of the image, and of all else that decides its embeddings
    positions: NDArray[np.intp]  # of its tokens; text may lie between them, as between tiles
    width: int  # of each token's embedding
    token: int  # the id by which the model's other tables know its tokens
    grid: tuple[int, int] | None  # its tokens' rows and columns, if the model uses M-RoPE
    is_bidirectional: bool  # its tokens see each other, so a prefill chunk can't end among them
    tiles: Callable[[], list[Tile]]  # decodes and resizes it, which a cache hit spares

    @property
    def start(self) -> int:
        return int(self.positions[0])

    @property
    def end(self) -> int:
        return int(self.positions[-1]) + 1

    @property
    def position_offset(self) -> int:
        """For later tokens. Under M-RoPE an image takes as many positions as its longer side."""
        return max(self.grid) - len(self.positions) if self.grid else 0
