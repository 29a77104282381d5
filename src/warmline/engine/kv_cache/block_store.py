"""One kind of block, in memory and on disk."""

from warmline.engine.kv_cache.block_pool import BlockPool
from warmline.engine.step import Backend
from warmline.storage.disk_cache import DiskCache


class BlockStore:
    def __init__(self, size: int, is_passing: bool, disk: DiskCache, backend: Backend) -> None:
        self.pool = BlockPool(size)
        self._is_passing, self._disk, self._backend = is_passing, disk, backend

    def has(self, key: bytes) -> bool:
        return bool(self.pool.find(key)) or self._disk.has(key)

    def restore(self, key: bytes, block: int) -> bool:
        """From disk. Leaves the block as it was on a miss."""
        contents = self._disk.read(key, self._backend.block_bytes(self._is_passing))
        if contents is not None:
            self._backend.write_block(self._is_passing, block, contents)
            self.pool.publish(block, key)
        return contents is not None

    def publish(self, blocks: dict[bytes, int], owner: str | None) -> None:
        for key, block in blocks.items():
            self.pool.publish(block, key)
        self._disk.keep(list(blocks), self._copy, owner, is_new=True)

    def mark_used(self, keys: list[bytes], owner: str | None) -> None:
        self._disk.keep(keys, self._copy, owner, is_new=False)

    def _copy(self, key: bytes) -> bytes | None:
        """Runs beside the loop. Holding the block would let a slow disk starve the cache."""
        publication = self.pool.find(key)
        if publication is None:
            return None
        contents = self._backend.read_block(self._is_passing, publication.block)
        return contents if self.pool.find(key) is publication else None
