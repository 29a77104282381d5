"""What the manager asks of a KV cache group: the layers that keep their state for equally long."""

from abc import ABC, abstractmethod
from array import array

from warmline.engine.kv_cache.block_store import BlockStore
from warmline.engine.sequence import Sequence


class KVCacheGroup(ABC):
    """Has a pool of its own, and fills one of each sequence's block tables."""

    def __init__(self, store: BlockStore, enable_prefix_caching: bool) -> None:
        self.store, self.pool = store, store.pool
        self._enable_prefix_caching = enable_prefix_caching

    def table(self, sequence: Sequence) -> "array[int]":
        return sequence.block_tables[self.store.group]

    def key(self, sequence: Sequence, index: int) -> bytes:
        """Of the sequence's block `index`. It starts with the group, since all share one disk."""
        return bytes([self.store.group]) + sequence.block_hash(index)[1:]

    @abstractmethod
    def admit(self, sequence: Sequence) -> bool:
        """Reserves what the sequence must be sure of while it runs. False if there is no room."""

    @abstractmethod
    def allocate(self, sequence: Sequence, positions: int) -> int:
        """Gives it blocks for up to that many positions, and returns how many they cover."""

    @abstractmethod
    def longest_hit(self, sequence: Sequence, first: int, last: int, on_disk: bool) -> int:
        """The most blocks, from `first` to `last`, after which cached state lets it resume."""

    @abstractmethod
    def skip(self, sequence: Sequence) -> None:
        """Its cursor is about to jump over a cached block."""

    @abstractmethod
    def resume(self, sequence: Sequence) -> bool:
        """Fetches what it needs after a jump, from disk too. False if some of that is gone."""

    @abstractmethod
    def commit(self, sequence: Sequence, filled: range) -> None:
        """A step has moved its cursor, and filled the blocks with these indices."""

    @abstractmethod
    def free(self, sequence: Sequence) -> None:
        """Releases its blocks, and what `admit` reserved."""

    def _cache(self, sequence: Sequence, indices: range | list[int]) -> None:
        if self._enable_prefix_caching and indices:
            table = self.table(sequence)
            self.store.cache({self.key(sequence, i): table[i] for i in indices}, sequence.owner)
