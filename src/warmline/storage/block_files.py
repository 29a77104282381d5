"""KV cache blocks on disk, a file each, shared by every process that uses the folder.

A file is a block, then a checksum of its key and contents, so one that is damaged, half written or
another block's is a miss. Its modification time says when it was last used. An owner is a stored
conversation, and its file lists the keys that it has used, so that deleting it can remove them.
"""

import os
import re
import shutil
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from xxhash import xxh3_128

KEY_BYTES = 32
CHECKSUM_BYTES = 16
LEFT_FREE = 256 * 10**6  # on the disk, so that the cache never crowds out a transcript

# The state folder may be one of the user's, with a "blocks" of its own in it.
_OWN_NAME = re.compile(r"[0-9a-f]+\.(block|owner|partial)")


class BlockFiles:
    """`has` and `read` may be called from any thread, and the rest from one."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._allowance = 0  # bytes that may be written before the folder is measured again

    def has(self, key: bytes) -> bool:
        return os.access(self._block_file(key), os.R_OK)

    def read(self, key: bytes, size: int) -> memoryview | None:
        file = self._block_file(key)
        with suppress(OSError):
            with file.open("rb") as opened:
                stored = memoryview(opened.read(size + CHECKSUM_BYTES + 1))
            if stored[size:] == _checksum(key, stored[:size]):
                return stored[:size]
            file.unlink()  # so that it is written again
        return None

    def touch(self, key: bytes) -> bool:
        """Marks a block as just used. False if it is not there."""
        try:
            os.utime(self._block_file(key))
        except FileNotFoundError:
            return False
        return True

    def write(self, key: bytes, block: bytes) -> None:
        """Does nothing if no room can be made."""
        size = len(block) + CHECKSUM_BYTES
        if size > self._allowance:
            self._make_room(size)
        if size > self._allowance:
            return
        self._allowance -= size
        partial = self._folder / f"{uuid.uuid4().hex}.partial"
        try:
            _append(partial, [block, _checksum(key, block)])
            partial.replace(self._block_file(key))
        finally:
            partial.unlink(missing_ok=True)

    def claim(self, owner: str, keys: Iterable[bytes]) -> None:
        """Records that the owner has used these blocks."""
        file = self._owner_file(owner)
        known = _keys_in(file)
        new = [key for key in keys if key not in known]
        if known or new:
            # A key that a crash cut short is padded, or all that follow would be misaligned.
            filling = bytes(-sum(map(len, known)) % KEY_BYTES)
            _append(file, [filling, *new])  # which touches it, so it is evicted after its blocks

    def inherit(self, owner: str, heir: str) -> None:
        self.claim(heir, _keys_in(self._owner_file(owner)))

    def forget(self, *owners: str) -> None:
        """Removes the blocks that no other owner has used."""
        files = {*map(self._owner_file, owners)}
        keys = set[bytes]().union(*map(_keys_in, files))
        for other in self._folder.glob("*.owner") if keys else ():
            if other not in files:
                keys -= _keys_in(other)
        for file in (*map(self._block_file, keys), *files):
            file.unlink(missing_ok=True)

    def size(self) -> int:
        return sum(size for _, size, _ in self._listing())

    def clear(self) -> None:
        for _, _, path in self._listing():
            Path(path).unlink(missing_ok=True)

    def _listing(self) -> list[tuple[int, int, str]]:
        """Each file's last use, size and path."""
        files = []
        for entry in os.scandir(self._folder) if self._folder.is_dir() else ():
            with suppress(FileNotFoundError):
                if _OWN_NAME.fullmatch(entry.name):
                    stat = entry.stat()
                    files.append((stat.st_mtime_ns, stat.st_size, entry.path))
        return files

    def _make_room(self, needed: int) -> None:
        """Evicts the least recently used files, of all the processes that share the folder."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        files = self._listing()
        used = sum(size for _, size, _ in files)
        limit = min(self._limit, used + shutil.disk_usage(self._folder).free - LEFT_FREE)
        allowance = max(needed, limit // 16)
        for _, size, path in sorted(files):
            if used + allowance <= limit:
                break
            Path(path).unlink(missing_ok=True)
            used -= size
        self._allowance = min(allowance, limit - used)

    def _block_file(self, key: bytes) -> Path:
        return self._folder / f"{key.hex()}.block"

    def _owner_file(self, owner: str) -> Path:
        return self._folder / f"{sha256(owner.encode()).hexdigest()}.owner"


def _checksum(key: bytes, block: bytes | memoryview) -> bytes:
    checksum = xxh3_128(key)
    checksum.update(block)
    return checksum.digest()


def _append(file: Path, pieces: Sequence[bytes]) -> None:
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    file.touch(mode=0o600)
    with file.open("ab") as opened:
        opened.writelines(pieces)


def _keys_in(file: Path) -> set[bytes]:
    try:
        listed = file.read_bytes()
    except FileNotFoundError:
        return set()
    return {listed[at : at + KEY_BYTES] for at in range(0, len(listed), KEY_BYTES)}
