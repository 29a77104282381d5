"""Which LoRA adapters the backend has in memory, and in which slots. They page in off the loop."""

from collections import Counter, OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import count
from weakref import WeakSet

from warmline.engine.step import Backend
from warmline.lora.adapter import Adapter
from warmline.system.job_thread import JobThread


@dataclass(frozen=True)
class LoRASlotConfig:
    max_loras: int  # in one batch
    max_cpu_loras: int  # in memory, which is the number of slots


@dataclass(eq=False, slots=True)
class LoRASlot:
    """Where the backend holds one adapter. It can't be evicted while sequences pin it."""

    index: int
    loading: Future[None]
    pins: int = 0

    @property
    def failure(self) -> BaseException | None:
        return self.loading.exception() if self.loading.done() else None


class LoRASlots:
    def __init__(self, backend: Backend, config: LoRASlotConfig) -> None:
        self.page_ins = 0
        self.on_loaded: Callable[[], None] | None = None  # called on the reading thread
        self._backend, self._config = backend, config
        self._pinned = 0  # slots
        self._slots: OrderedDict[Adapter, LoRASlot] = OrderedDict()  # least recently used first
        self._wanted: Counter[Adapter] = Counter()  # by sequences, with a slot or still waiting
        self._retired: WeakSet[Adapter] = WeakSet()
        # One thread, so that what is done to a slot happens in order.
        self._reader = JobThread("warmline-adapters")

    @property
    def resident(self) -> int:
        return len(self._slots)

    @property
    def is_wanted(self) -> bool:
        """Whether any sequence has an adapter."""
        return bool(self._wanted)

    def want(self, adapter: Adapter) -> None:
        """A sequence that names this adapter has joined the queue."""
        self._wanted[adapter] += 1

    def pin(self, adapter: Adapter) -> LoRASlot | None:
        """Its slot, which may still be loading. None if `max_loras` others are pinned."""
        slot = self._slots.get(adapter)
        if not (slot and slot.pins):
            if self._pinned == self._config.max_loras:
                return None
            self._pinned += 1
        slot = slot or self._page_in(adapter)
        slot.pins += 1
        return slot

    def release(self, adapter: Adapter, slot: LoRASlot | None) -> None:
        """Undoes `want`, and `pin` if the sequence got a slot."""
        if slot:
            slot.pins -= 1
            self._pinned -= not slot.pins
            self._slots.move_to_end(adapter)
            if slot.failure and not slot.pins:  # so that the next request tries again
                self._evict(adapter)
        self._wanted[adapter] -= 1
        if not self._wanted[adapter]:
            del self._wanted[adapter]
            if adapter in self._retired:
                self._evict(adapter)

    def preload(self, adapter: Adapter) -> Future[None] | None:
        """Starts to page it in, if a slot is empty."""
        has_room = len(self._slots) < self._config.max_cpu_loras and adapter not in self._slots
        return self._page_in(adapter).loading if has_room else None

    def retire(self, adapter: Adapter) -> None:
        """Frees its memory once no sequence wants it."""
        self._retired.add(adapter)
        if adapter not in self._wanted:
            self._evict(adapter)

    def mark_failed(self, causes: dict[int, Exception]) -> None:
        """A restarted backend could not load the adapters in these slots again."""
        for adapter, slot in list(self._slots.items()):
            if slot.index in causes:
                slot.loading = Future()
                slot.loading.set_exception(causes[slot.index])
                if not slot.pins:
                    self._evict(adapter)

    def close(self) -> None:
        self.on_loaded = None
        for slot in self._slots.values():
            slot.loading.cancel()
        self._reader.close()

    def _page_in(self, adapter: Adapter) -> LoRASlot:
        if len(self._slots) == self._config.max_cpu_loras:
            # The least recently used, preferring one that no queued sequence wants.
            idle = [other for other, slot in self._slots.items() if not slot.pins]
            self._evict(min(idle, key=self._wanted.__contains__))
        taken = {slot.index for slot in self._slots.values()}
        index = next(index for index in count() if index not in taken)
        loading = self._reader.submit(partial(self._backend.load_adapter, index, adapter))
        loading.add_done_callback(lambda _: self.on_loaded and self.on_loaded())
        self.page_ins += 1
        self._slots[adapter] = LoRASlot(index, loading)
        return self._slots[adapter]

    def _evict(self, adapter: Adapter) -> None:
        if slot := self._slots.pop(adapter, None):
            slot.loading.cancel()
            self._reader.submit(partial(self._backend.drop_adapter, slot.index))
