"""The KV cache's tier on disk. Writes happen in order, on a thread of their own."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from warmline.storage.block_files import BlockFiles
from warmline.system.job_thread import JobThread

logger = logging.getLogger("warmline")

MEASURE_SECONDS = 30

# Gives a block's contents, or None if it has left memory. Called on the writing thread.
Source = Callable[[bytes], bytes | None]


@dataclass(frozen=True)
class DiskCacheConfig:
    folder: Path
    max_bytes: int  # 0 turns it off


class DiskCache:
    def __init__(self, config: DiskCacheConfig) -> None:
        self._is_on = config.max_bytes > 0
        self._files = BlockFiles(config.folder, config.max_bytes)
        self._writer, self.failures = JobThread("warmline-disk"), 0
        self._size, self._next_measure = 0, 0.0

    def size(self) -> int:
        """In bytes, as last measured. Returns at once, and measures again if that was long ago."""
        if time.monotonic() >= self._next_measure:
            self._next_measure = time.monotonic() + MEASURE_SECONDS
            self._later(self._measure)
        return self._size

    def has(self, key: bytes) -> bool:
        return self._is_on and self._files.has(key)

    def read(self, key: bytes, size: int) -> memoryview | None:
        return self._files.read(key, size) if self._is_on else None

    def keep(self, keys: Sequence[bytes], source: Source, owner: str | None, is_new: bool) -> None:
        """Writes the blocks that are not on disk, and marks them all as used. Returns at once.

        Blocks that were just computed replace what is there, which may be damaged.
        """
        if self._is_on and keys:
            self._later(lambda: self._keep(keys, source, owner, is_new))

    def inherit(self, owner: str, heir: str) -> None:
        """A forked session uses its original's blocks too."""
        self._later(lambda: self._files.inherit(owner, heir))

    def forget(self, *owners: str) -> None:
        """Removes the blocks that only these owners used, and waits until they are gone."""
        self._later(lambda: self._files.forget(*owners))
        self.flush()

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def _keep(self, keys: Sequence[bytes], source: Source, owner: str | None, is_new: bool) -> None:
        if owner:
            self._files.claim(owner, keys)
        # Last first, so that a prefix is evicted from its end and what remains is still usable.
        for key in reversed(keys):
            if (is_new or not self._files.touch(key)) and (block := source(key)):
                self._files.write(key, block)
        if owner:
            self._files.claim(owner, ())  # touches the owner's file, so that it outlives the blocks

    def _measure(self) -> None:
        self._size = self._files.size()

    def _later(self, job: Callable[[], None]) -> None:
        self._writer.submit(job).add_done_callback(self._warn_once)

    def _warn_once(self, done: Future[None]) -> None:
        if (error := done.exception()) and not self.failures:
            logger.warning("the disk cache can't be written, so it will miss: %s", error)
        self.failures += bool(error)
