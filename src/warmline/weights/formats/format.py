"""A block-quantised weight format, as data."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class WeightFormat:
    """A matrix's row is a run of blocks, each of which holds the weights of some inputs."""

    name: str  # as the precision plan shows it
    block_inputs: int
    block_bytes: int
    # The reference decoder, from rows of bytes to rows of weights.
    decode: Callable[[NDArray[np.uint8]], NDArray[np.float32]] = field(repr=False, compare=False)

    def has_kernel(self, inputs: int) -> bool:
        """Whether rows of this width can run as stored. Others are decoded when they are loaded."""
        return inputs % 32 == 0 and self.block_inputs % 16 == 0

    def row_bytes(self, inputs: int) -> int:
        return inputs // self.block_inputs * self.block_bytes
