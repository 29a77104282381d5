"""Loads a vision tower on first use, and runs it a slice of time at once, on either backend."""

import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from warmline.backends.arena import Array
from warmline.program.ops import MergePatches
from warmline.program.vision import Tile

# Yields None wherever it can pause, and at last the tile's embeddings.
Tower = Callable[[Tile], Iterator[Array | None]]


class TowerRunner:
    def __init__(self, load: Callable[[], Tower]) -> None:
        self._load, self._loading = load, threading.Lock()
        self._tower: Tower | None = None
        self._pieces: Iterator[Array | None] = iter(())

    def load(self) -> Tower:
        with self._loading:
            self._tower = self._tower or self._load()
            return self._tower

    def encode(self, tile: Tile | None, seconds: float) -> Array | None:
        deadline = time.monotonic() + seconds
        if tile:
            self._pieces = self.load()(tile)
        while (result := next(self._pieces)) is None and time.monotonic() < deadline:
            pass
        return result


def merge_patches(op: MergePatches, x: Any) -> Any:
    """Of a NumPy array or a tensor."""
    runs = x.reshape(-1, op.count, x.shape[1])
    if op.mode == "mean":  # added in one order, on any machine
        return sum(runs[:, index] for index in range(op.count)) / op.count
    return (runs.swapaxes(1, 2) if op.mode == "interleave" else runs).reshape(len(runs), -1)
