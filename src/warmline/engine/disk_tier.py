"""Moves blocks between the backend's memory and the disk cache."""

from warmline.engine.blocks import BlockPool
from warmline.engine.step import Backend
from warmline.storage.disk_cache import DiskCache


class DiskTier:
    def __init__(self, disk: DiskCache, pool: BlockPool, backend: Backend) -> None:
        self._disk, self._pool, self._backend = disk, pool, backend

    def restore(self, key: bytes, block: int) -> bool:
        """Leaves the block as it was on a miss."""
        contents = self._disk.read(key, self._backend.block_bytes)
        if contents is not None:
            self._backend.write_block(block, contents)
        return contents is not None

    def keep(self, keys: list[bytes], owner: str | None, is_new: bool) -> None:
        self._disk.keep(keys, self._copy, owner, is_new)

    def _copy(self, key: bytes) -> bytes | None:
        """Runs beside the loop. Holding the block would let a slow disk starve the cache."""
        publication = self._pool.find(key)
        if publication is None:
            return None
        contents = self._backend.read_block(publication.block)
        return contents if self._pool.find(key) is publication else None
