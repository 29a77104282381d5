"""One open GGUF file, which someone may replace, overwrite or cut short while it is in use."""

import mmap
import os
import weakref
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from warmline.errors import LoadError
from warmline.weights.sources.gguf.header import parse_header


class Shard:
    """Tensors are located as views of a mapping, but their bytes are read from the descriptor.

    Touching a mapped page that has been cut off would kill the process with SIGBUS.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            self.status = os.fstat(self._descriptor)
            self.mapped = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
            self.header = parse_header(self.mapped)
        except (OSError, ValueError, LoadError) as error:
            raise LoadError(f"{path} can't be read as GGUF: {error}") from error
        self.mapped.madvise(mmap.MADV_DONTNEED)
        self._address = np.frombuffer(self.mapped, np.uint8).ctypes.data

    def offset_of(self, view: NDArray[np.uint8]) -> int | None:
        """None if it is not one run of this file's bytes."""
        offset = view.ctypes.data - self._address
        return offset if 0 <= offset < len(self.mapped) and view.flags.c_contiguous else None

    def read_into(self, buffer: NDArray[np.uint8], offset: int) -> None:
        rest = buffer.reshape(-1)
        try:
            while len(rest) and (count := os.preadv(self._descriptor, [rest.data], offset)):
                rest, offset = rest[count:], offset + count
            now = os.fstat(self._descriptor)
        except OSError as error:
            raise LoadError(f"{self.path} can't be read: {error}") from error
        # Renaming another file over it, or deleting it, changes neither.
        then = self.status
        if len(rest) or (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            raise LoadError(f"{self.path} has changed since it was opened; load it again")
