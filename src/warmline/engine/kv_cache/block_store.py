"""One KV cache group's pool of blocks in memory, backed by the disk cache."""

from warmline.engine.kv_cache.block_pool import BlockPool
from warmline.engine.step import Backend
from warmline.program.ops import CacheGroup
from warmline.storage.disk_cache import DiskCache


class BlockStore:
    """Only `has` with `on_disk`, and `load`, wait for the disk. Writes happen in the background."""

    def __init__(self, group: CacheGroup, size: int, disk: DiskCache, backend: Backend) -> None:
        self.group, self.pool = group, BlockPool(size)
        self._disk, self._backend = disk, backend

    def has(self, key: bytes, on_disk: bool) -> bool:
        return bool(self.pool.find(key)) or (on_disk and self._disk.has(key))

    def load(self, key: bytes, block: int) -> bool:
        """Fills `block` from disk. On a miss, returns False and leaves it as it was."""
        contents = self._disk.read(key, self._backend.block_bytes(self.group))
        if contents is not None:
            self._backend.write_block(self.group, block, contents)
            self.pool.cache(block, key)
        return contents is not None

    def cache(self, blocks: dict[bytes, int], owner: str | None) -> None:
        """Enters newly computed blocks in the prefix index, and writes them through to disk."""
        for key, block in blocks.items():
            self.pool.cache(block, key)
        self._disk.keep(list(blocks), self._copy, owner, is_new=True)

    def mark_used(self, keys: list[bytes], owner: str | None) -> None:
        self._disk.keep(keys, self._copy, owner, is_new=False)

    def _copy(self, key: bytes) -> bytes | None:
        """Runs on the disk's thread, and gives None if the block was evicted meanwhile.

        It takes no reference to the block, which would let a slow disk starve the pool.
        """
        cached = self.pool.find(key)
        if cached is None:
            return None
        contents = self._backend.read_block(self.group, cached.block)
        return contents if self.pool.find(key) is cached else None
