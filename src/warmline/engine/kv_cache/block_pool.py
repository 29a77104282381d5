"""Which cache blocks are in use, and which hold a prefix worth keeping."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Publication:
    block: int


class BlockPool:
    """A published block never changes, and outlives its users until its room is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._users: dict[int, int] = {}
        self._blank: list[int] = []
        # Blocks from here up were never handed out, so their memory is not resident.
        self._untouched = 0
        self._idle: OrderedDict[int, None] = OrderedDict()  # published and unused, oldest first
        self._published: dict[bytes, Publication] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.size - len(self._users)

    def allocate(self) -> int:
        if self._blank:
            block = self._blank.pop()
        elif self._untouched < self.size:
            block = self._untouched
            self._untouched += 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._published[self._key_of.pop(block)]
        self._users[block] = 1
        return block

    def share(self, key: bytes) -> int | None:
        """Takes a reference to the block published under `key`, if there is one."""
        if key not in self._published:
            return None
        block = self._published[key].block
        self._idle.pop(block, None)
        self._users[block] = self._users.get(block, 0) + 1
        return block

    def find(self, key: bytes) -> Publication | None:
        """Any thread may call this. While it gives the same object, the block has not changed."""
        return self._published.get(key)

    def is_published(self, block: int) -> bool:
        return block in self._key_of

    def forget(self) -> None:
        """Withdraws every publication."""
        self._blank += self._idle
        self._published, self._key_of, self._idle = {}, {}, OrderedDict()

    def publish(self, block: int, key: bytes) -> None:
        if key not in self._published:
            self._published[key] = Publication(block)
            self._key_of[block] = key

    def release(self, blocks: Sequence[int]) -> None:
        # Last first, so that a prefix is evicted from its end and what remains is still usable.
        for block in reversed(blocks):
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
                if block in self._key_of:
                    self._idle[block] = None
                else:
                    self._blank.append(block)
