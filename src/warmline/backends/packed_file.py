"""Keeps packed weights on disk, so that later starts only map and check them.

The file is the arrays, then a digest of the recipe that made them, then a checksum of the arrays.
"""

import logging
import mmap
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import numpy as np
from filelock import FileLock
from xxhash import xxh3_128_digest

from warmline.backends.arena import Array
from warmline.weights.network import Network

logger = logging.getLogger("warmline")


class Store:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(
        self,
        network: Network,
        variant: object,
        recipe: object,
        size: int,
        pack: Callable[[], Array],
    ) -> tuple[Array, bytes]:
        """There is a file for each variant, so a new recipe's takes the place of the old one."""
        if (stamp := network.checkpoint.stamp) is None:
            memory = pack()
            return memory, xxh3_128_digest(memory.data)
        name = sha256(repr((network.folder, variant)).encode()).hexdigest()[:32]
        return _load_or_pack(
            self._folder / f"{name}.packed", repr((name, stamp, recipe)), size, pack
        )


def _load_or_pack(
    file: Path, recipe: str, size: int, pack: Callable[[], Array]
) -> tuple[Array, bytes]:
    """Returns the packed bytes and their checksum. A file that is stale or damaged is replaced."""
    digest = sha256(recipe.encode()).digest()
    if found := _map(file, digest, size):
        return found
    memory = None
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(file.with_suffix(".lock")):
            if found := _map(file, digest, size):  # another process packed it meanwhile
                return found
            memory = pack()
            _write(file, memory, digest)
            memory = None  # freed before the file's pages become resident too
            if found := _map(file, digest, size):
                return found
            raise OSError(f"{file} does not read back as it was written")
    except OSError as error:
        logger.warning("packed weights can't be kept, so each start will be slow: %s", error)
    memory = pack() if memory is None else memory
    return memory, xxh3_128_digest(memory.data)


def _map(file: Path, digest: bytes, size: int) -> tuple[Array, bytes] | None:
    with suppress(OSError, ValueError), file.open("rb") as opened:
        mapped = mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ)
        if len(mapped) == size + 48 and mapped[size:-16] == digest:
            memory = np.frombuffer(mapped, np.uint8, size)
            if xxh3_128_digest(memory.data) == mapped[-16:]:
                return memory, mapped[-16:]
    return None


def _write(file: Path, memory: Array, digest: bytes) -> None:
    # Renamed into place, so that a process that has the old file mapped is not disturbed.
    partial = file.with_suffix(".partial")
    try:
        with partial.open("wb") as opened:
            opened.writelines([memory.data, digest, xxh3_128_digest(memory.data)])
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
