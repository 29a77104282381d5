"""Matrices that a checkpoint holds only as rows of a larger one, as MLA's in kv_b_proj."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmline.program.ops import Tensor
from warmline.weights.checkpoint import Checkpoint
from warmline.weights.formats.format import WeightFormat


class Unfuser:
    """`is_stored` says which of those matrices the files have by themselves after all."""

    def __init__(
        self, tensors: Iterable[Tensor], is_stored: Callable[[Tensor], bool] = lambda _: False
    ) -> None:
        tensors = list(tensors)
        self._rows = {t.name: t.fused_rows for t in tensors if t.fused_in and not is_stored(t)}
        # What the files must hold.
        self.stored = [*dict.fromkeys(self._rows.get(t.name, t).whole for t in tensors)]

    def wrap(self, checkpoint: Checkpoint) -> Checkpoint:
        """From a checkpoint of the `stored` tensors to one of those that were asked for."""
        return _Unfused(checkpoint, self._rows) if self._rows else checkpoint


class _Unfused(Checkpoint):
    def __init__(self, inner: Checkpoint, rows: dict[str, Tensor]) -> None:
        self._inner, self._rows, self.files = inner, rows, inner.files
        self.stamp = inner.stamp

    def digest(self) -> bytes:
        return self._inner.digest()

    def stored_name(self, tensor: Tensor) -> str:
        return tensor.name if tensor.name in self._rows else self._inner.stored_name(tensor)

    def dtype(self, tensor: Tensor) -> str:
        return self._inner.dtype(self._source(tensor))

    def format(self, tensor: Tensor) -> WeightFormat | None:
        """Blocks run along rows, so a transposed matrix has to be decoded."""
        return None if self._is_transposed(tensor) else self._inner.format(self._source(tensor))

    def input_order(self, tensor: Tensor) -> NDArray[np.int32] | None:
        return (
            None if self._is_transposed(tensor) else self._inner.input_order(self._source(tensor))
        )

    def read_stored(self, whole: Tensor, start: int, stop: int) -> NDArray[np.float32]:
        if whole.name not in self._rows:
            return self._inner.read_stored(whole, start, stop)
        if self._is_transposed(whole):
            return np.ascontiguousarray(self._inner.read(self._source(whole)).T[start:stop])
        return self._inner.read(self._source(whole), slice(start, stop))

    def read_stored_floats(self, whole: Tensor, start: int, stop: int) -> NDArray[Any]:
        if whole.name in self._rows:
            return self.read_stored(whole, start, stop)
        return self._inner.read_stored_floats(whole, start, stop)

    def read_stored_blocks(self, whole: Tensor, start: int, stop: int) -> NDArray[np.uint8]:
        return self._inner.read_blocks(self._source(whole), slice(start, stop))

    def _source(self, tensor: Tensor) -> Tensor:
        return self._rows.get(tensor.name, tensor)

    def _is_transposed(self, tensor: Tensor) -> bool:
        return tensor.name in self._rows and bool(tensor.fused_in and tensor.fused_in.transposed)
