"""Named arrays laid out in one run of memory, whose size is known before it exists."""

import math
import mmap
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

Key = TypeVar("Key", bound=Hashable)
Array = NDArray[Any]

CACHE_LINE = 64


class Layout(Generic[Key]):
    def __init__(self) -> None:
        self.size = 0
        self._entries: dict[Key, tuple[int, tuple[int, ...], np.dtype[Any]]] = {}

    def add(self, key: Key, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> None:
        """A key that is already there keeps its place."""
        if key not in self._entries:
            self._entries[key] = (self.size, shape, np.dtype(dtype))
            size = math.prod(shape) * np.dtype(dtype).itemsize
            self.size += size + -size % CACHE_LINE

    def spans(self) -> dict[Key, slice]:
        return {
            key: slice(offset, offset + math.prod(shape) * dtype.itemsize)
            for key, (offset, shape, dtype) in self._entries.items()
        }

    def views(self, memory: Array) -> dict[Key, Array]:
        return {
            key: np.ndarray(shape, dtype, memory, offset)
            for key, (offset, shape, dtype) in self._entries.items()
        }


def allocate(size: int, huge_pages: bool = False) -> NDArray[np.uint8]:
    """Page-aligned zeros, which become resident only when they are touched.

    Huge pages take fewer faults and TLB misses, and suit memory that will all be used.
    """
    memory = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
    if huge_pages:
        ask_for_huge_pages(memory)
    return np.frombuffer(memory, np.uint8, size)


def ask_for_huge_pages(memory: mmap.mmap) -> None:
    with suppress(AttributeError, OSError):  # where the system has none
        memory.madvise(mmap.MADV_HUGEPAGE)
