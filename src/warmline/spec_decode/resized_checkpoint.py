"""Fits a draft model's vocabulary to its target's, where the two are padded to different sizes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmline.program.ops import Tensor
from warmline.program.program import Program
from warmline.weights.checkpoint import Checkpoint
from warmline.weights.formats.format import WeightFormat


class ResizedCheckpoint(Checkpoint):
    """Gives a tensor fewer rows than `program` stores, or more, as zeros."""

    def __init__(self, checkpoint: Checkpoint, program: Program) -> None:
        self._inner, self._stored = checkpoint, {t.name: t for t in program.tensors}
        self.files, self.stamp = checkpoint.files, checkpoint.stamp

    def digest(self) -> bytes:
        return self._inner.digest()

    def stored_name(self, tensor: Tensor) -> str:
        return self._inner.stored_name(tensor)

    def dtype(self, tensor: Tensor) -> str:
        return self._inner.dtype(tensor)

    def format(self, tensor: Tensor) -> WeightFormat | None:
        return self._inner.format(tensor)

    def input_order(self, tensor: Tensor) -> NDArray[np.int32] | None:
        return self._inner.input_order(tensor)

    def read_stored(self, whole: Tensor, start: int, stop: int) -> NDArray[np.float32]:
        return self._padded(self._inner.read_stored, whole, start, stop)

    def read_stored_blocks(self, whole: Tensor, start: int, stop: int) -> NDArray[np.uint8]:
        """A block of zero bytes has a scale of zero, or codes for zero, in every format."""
        return self._padded(self._inner.read_stored_blocks, whole, start, stop)

    def _padded(
        self, read: Callable[[Tensor, int, int], NDArray[Any]], whole: Tensor, start: int, stop: int
    ) -> NDArray[Any]:
        stored = self._stored[whole.name]
        if stop <= (height := stored.shape[0]):
            return read(stored, start, stop)
        last = read(stored, min(start, height - 1), height)  # at least one row, for its width
        rows = np.zeros((stop - start, *last.shape[1:]), last.dtype)
        if start < height:
            rows[: height - start] = last
        return rows
