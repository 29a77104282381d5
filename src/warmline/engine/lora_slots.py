"""Which adapters are resident, and which are in use. Reading them happens off the loop."""

from collections import Counter, OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import count
from weakref import WeakSet

from warmline.engine.step import Backend
from warmline.lora.reader import Adapter
from warmline.runtime.options import Options
from warmline.system.job_thread import JobThread


@dataclass(eq=False, slots=True)
class Seat:
    """An adapter's place in the backend. It can't be given to another while it has holders."""

    slot: int
    loading: Future[None]
    holders: int = 0

    @property
    def failure(self) -> BaseException | None:
        return self.loading.exception() if self.loading.done() else None


class LoRASlots:
    def __init__(self, backend: Backend, options: Options) -> None:
        self.page_ins = 0
        self.on_loaded: Callable[[], None] | None = None  # called on the reading thread
        self._backend = backend
        self._size = options.resident_adapters
        self._most_held = options.max_loras or self._size
        self._held = 0
        self._seats: OrderedDict[Adapter, Seat] = OrderedDict()  # the longest unused first
        self._wanted: Counter[Adapter] = Counter()  # by sequences, seated or not
        self._retired: WeakSet[Adapter] = WeakSet()
        # One thread, so that what is done to a slot happens in order.
        self._reader = JobThread("warmline-adapters")

    @property
    def resident(self) -> int:
        return len(self._seats)

    def want(self, adapter: Adapter) -> None:
        self._wanted[adapter] += 1

    def hold(self, adapter: Adapter) -> Seat | None:
        """None if too many others are held."""
        seat = self._seats.get(adapter)
        if not (seat and seat.holders):
            if self._held == self._most_held:
                return None
            self._held += 1
        seat = seat or self._page_in(adapter)
        seat.holders += 1
        return seat

    def release(self, adapter: Adapter, seat: Seat | None) -> None:
        """Undoes `want`, and `hold` if there is a seat."""
        if seat:
            seat.holders -= 1
            self._held -= not seat.holders
            self._seats.move_to_end(adapter)
            if seat.failure and not seat.holders:  # so that the next request tries again
                self._evict(adapter)
        self._wanted[adapter] -= 1
        if not self._wanted[adapter]:
            del self._wanted[adapter]
            if adapter in self._retired:
                self._evict(adapter)

    def warm(self, adapter: Adapter) -> Future[None] | None:
        """Starts reading it, if there is room to spare."""
        has_room = len(self._seats) < self._size and adapter not in self._seats
        return self._page_in(adapter).loading if has_room else None

    def retire(self, adapter: Adapter) -> None:
        """Frees its memory once no sequence wants it."""
        self._retired.add(adapter)
        if adapter not in self._wanted:
            self._evict(adapter)

    def lose(self, causes: dict[int, Exception]) -> None:
        """The backend no longer has what was in these slots."""
        for adapter, seat in list(self._seats.items()):
            if seat.slot in causes:
                seat.loading = Future()
                seat.loading.set_exception(causes[seat.slot])
                if not seat.holders:
                    self._evict(adapter)

    def close(self) -> None:
        self.on_loaded = None
        for seat in self._seats.values():
            seat.loading.cancel()
        self._reader.close()

    def _page_in(self, adapter: Adapter) -> Seat:
        if len(self._seats) == self._size:
            idle = [other for other, seat in self._seats.items() if not seat.holders]
            self._evict(min(idle, key=self._wanted.__contains__))
        taken = {seat.slot for seat in self._seats.values()}
        slot = next(slot for slot in count() if slot not in taken)
        loading = self._reader.submit(partial(self._backend.load_adapter, slot, adapter))
        loading.add_done_callback(lambda _: self.on_loaded and self.on_loaded())
        self.page_ins += 1
        self._seats[adapter] = Seat(slot, loading)
        return self._seats[adapter]

    def _evict(self, adapter: Adapter) -> None:
        if seat := self._seats.pop(adapter, None):
            seat.loading.cancel()
            self._reader.submit(partial(self._backend.drop_adapter, seat.slot))
