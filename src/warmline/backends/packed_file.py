"""Keeps packed weights on disk, so that later starts only map and check them.

The file is the arrays, then a digest of the recipe that made them, then a checksum of the arrays.
A `.source` file beside it names the checkpoint's files, so that it can be deleted once they are.
"""

import fcntl
import json
import logging
import mmap
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from warmline.backends.arena import Array, ask_for_huge_pages
from warmline.weights.checkpoint import stamp_of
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
        """The packed bytes and their checksum. There is one file per checkpoint and `variant`.

        It is packed again, in place, when the checkpoint or the `recipe` changes.
        """
        if (stamp := network.checkpoint.stamp) is None:
            memory = pack()
            return memory, xxh3_128_digest(memory.data)
        # The hub's cache links each commit to blobs named by content, so commits that leave the
        # weights alone resolve to the same files.
        files = [str(file.resolve()) for file in network.checkpoint.files]
        name = sha256(repr((files, variant)).encode()).hexdigest()[:32]
        source = json.dumps({"files": files, "stamp": stamp})
        file = self._folder / f"{name}.packed"
        return _load_or_pack(file, source, repr((name, stamp, recipe)), size, pack)


def _load_or_pack(
    file: Path, source: str, recipe: str, size: int, pack: Callable[[], Array]
) -> tuple[Array, bytes]:
    digest = sha256(recipe.encode()).digest()
    if found := _map(file, digest, size):
        return found
    memory = None
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with file.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if found := _map(file, digest, size):  # another process packed it meanwhile
                return found
            delete_stale(file.parent)
            file.with_suffix(".source").write_text(source)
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


class PackedFile(NamedTuple):
    path: Path
    size: int
    sources: tuple[Path, ...]  # the checkpoint's files
    is_stale: bool  # they have since been changed or removed

    def delete(self) -> None:
        for suffix in (".packed", ".source"):
            self.path.with_suffix(suffix).unlink(missing_ok=True)


def packed_files(folder: Path) -> list[PackedFile]:
    found = []
    for file in folder.glob("*.packed"):
        size, sources, is_stale = 0, tuple[Path, ...](), True
        with suppress(OSError, ValueError, LookupError, TypeError):
            size, source = file.stat().st_size, json.loads(file.with_suffix(".source").read_bytes())
            sources = tuple(map(Path, source["files"]))
            is_stale = stamp_of(sources) != source["stamp"]
        found.append(PackedFile(file, size, sources, is_stale))
    return found


def delete_stale(folder: Path) -> None:
    for file in packed_files(folder):
        if file.is_stale:
            file.delete()


def _map(file: Path, digest: bytes, size: int) -> tuple[Array, bytes] | None:
    with suppress(OSError, ValueError), file.open("rb") as opened:
        mapped = mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ)
        ask_for_huge_pages(mapped)  # or what is read back from disk comes in small ones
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
