"""A model's tensors, read a few rows at a time: as floats, or in their stored format."""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from os import stat_result
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  # teaches NumPy the name "bfloat16"
import numpy as np
from numpy.typing import NDArray

from warmline.program.ops import Tensor
from warmline.weights.formats.format import WeightFormat


def stamp_of(files: Iterable[Path | stat_result]) -> str:
    """Changes whenever the files' contents may have, without reading them."""
    statuses = (file.stat() if isinstance(file, Path) else file for file in files)
    return repr([(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in statuses])


class Checkpoint(ABC):
    files: Sequence[Path] = ()  # that hold the weights
    stamp: str | None = None  # of those files when they were opened, by which caches are found

    @abstractmethod
    def digest(self) -> bytes:
        """A hash of the weights' contents. It reads them all."""

    @abstractmethod
    def stored_name(self, tensor: Tensor) -> str:
        """The tensor's name in the file, which tied tensors share."""

    @abstractmethod
    def dtype(self, tensor: Tensor) -> str: ...

    @abstractmethod
    def read_stored(self, whole: Tensor, start: int, stop: int) -> NDArray[np.float32]: ...

    def read_stored_floats(self, whole: Tensor, start: int, stop: int) -> NDArray[Any]:
        """`read_stored`, or a view of the file in its own dtype, which may not be finite."""
        return self.read_stored(whole, start, stop)

    def format(self, tensor: Tensor) -> WeightFormat | None:
        """The format of a matrix that is stored quantised; None for floats."""
        return None

    def read_stored_blocks(self, whole: Tensor, start: int, stop: int) -> NDArray[np.uint8]:
        """Rows of a matrix that has a `format`, as that format's bytes. May be a view of a file."""
        raise NotImplementedError

    def input_order(self, tensor: Tensor) -> NDArray[np.int32] | None:
        """For each column of its blocks, the input that it multiplies; None if they are in order.

        Columns can't be moved between blocks, so the input is permuted instead. `read` undoes this.
        """
        return None

    def read(self, tensor: Tensor, rows: slice = slice(None)) -> NDArray[np.float32]:
        """Decoded, and laid out as transformers has it."""
        if tensor.fill is not None:
            return np.full(tensor.shape, tensor.fill, np.float32)[rows]
        values = _read_rows(self.read_stored, tensor, rows)
        return values + np.float32(tensor.plus) if tensor.plus else values

    def read_floats(self, tensor: Tensor, rows: slice) -> NDArray[Any]:
        """`read`, with no copy where none is needed; see `read_stored_floats`."""
        if tensor.fill is not None or tensor.plus:
            return self.read(tensor, rows)
        return _read_rows(self.read_stored_floats, tensor, rows)

    def read_blocks(self, tensor: Tensor, rows: slice = slice(None)) -> NDArray[np.uint8]:
        return _read_rows(self.read_stored_blocks, tensor, rows)


def _read_rows(
    read: Callable[[Tensor, int, int], NDArray[Any]], tensor: Tensor, rows: slice
) -> NDArray[Any]:
    """`rows` count within this rank's part of the tensor."""
    start, stop, _ = rows.indices(tensor.shape[0])
    pieces = []
    for run in tensor.part.runs if tensor.part else [range(tensor.shape[0])]:
        if wanted := run[max(start, 0) : max(stop, 0)]:
            pieces.append(read(tensor.whole, wanted.start, wanted.stop))
        start, stop = start - len(run), stop - len(run)
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


class RandomCheckpoint(Checkpoint):
    """Repeatable random weights, of a size that keeps activations in a trained model's range."""

    def __init__(self) -> None:
        self._noise = np.random.default_rng(0).random(2**20, np.float32) - np.float32(0.5)

    def digest(self) -> bytes:
        return bytes(16)

    def stored_name(self, tensor: Tensor) -> str:
        return min(tensor.name, tensor.tied_to or tensor.name)

    def dtype(self, tensor: Tensor) -> str:
        return "bfloat16"

    def read_stored(self, whole: Tensor, start: int, stop: int) -> NDArray[np.float32]:
        """Each row is a slice of one noise buffer: much quicker than drawing every value."""
        width, seed = math.prod(whole.shape[1:]), zlib.crc32(self.stored_name(whole).encode())
        runs = np.lib.stride_tricks.sliding_window_view(self._noise, width)
        values = runs[(seed + np.arange(start, stop) * 2654435761) % len(runs)]
        values *= whole.shape[-1] ** -0.5
        is_gain = len(whole.shape) == 1 and not whole.name.endswith("bias")
        values += (1 - whole.plus) * is_gain
        return np.asarray(values, np.float32).reshape(-1, *whole.shape[1:])
