"""One KV cache group's blocks in memory: reference counts, the prefix index and LRU eviction."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class CachedBlock:
    """An entry of the prefix index. Caching a block again makes a new one."""

    block: int


class BlockPool:
    """A cached block never changes. It outlives its sequences until `allocate` evicts it."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._ref_counts: dict[int, int] = {}
        self._free: list[int] = []  # unreferenced, and holding nothing worth keeping
        # Blocks from here up were never handed out, so their memory is not resident.
        self._untouched = 0
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached, unreferenced; LRU first
        self._cached: dict[bytes, CachedBlock] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.size - len(self._ref_counts)

    def allocate(self) -> int:
        if self._free:
            block = self._free.pop()
        elif self._untouched < self.size:
            block = self._untouched
            self._untouched += 1
        else:
            block = self._evict()
        self._ref_counts[block] = 1
        return block

    def share(self, key: bytes) -> int | None:
        """Takes a reference to the block cached under `key`, if there is one."""
        if key not in self._cached:
            return None
        block = self._cached[key].block
        self._evictable.pop(block, None)
        self._ref_counts[block] = self._ref_counts.get(block, 0) + 1
        return block

    def find(self, key: bytes) -> CachedBlock | None:
        """Any thread may call this. While it gives the same object, the block has not changed."""
        return self._cached.get(key)

    def is_cached(self, block: int) -> bool:
        return block in self._key_of

    def reset_prefix_cache(self) -> None:
        self._free += self._evictable
        self._cached, self._key_of, self._evictable = {}, {}, OrderedDict()

    def cache(self, block: int, key: bytes) -> None:
        """Enters a full block in the prefix index, unless another already has its key."""
        if key not in self._cached:
            self._cached[key] = CachedBlock(block)
            self._key_of[block] = key

    def release(self, blocks: Sequence[int]) -> None:
        # Last first, so that a prefix is evicted from its end and what remains is still usable.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if not self._ref_counts[block]:
                del self._ref_counts[block]
                if block in self._key_of:
                    self._evictable[block] = None
                else:
                    self._free.append(block)

    def _evict(self) -> int:
        """Takes the least recently released block out of the prefix index."""
        block, _ = self._evictable.popitem(last=False)
        del self._cached[self._key_of.pop(block)]
        return block
