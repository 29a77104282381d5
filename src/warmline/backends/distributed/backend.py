"""Sends each step to every rank, and restarts them all if one dies or hangs."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import suppress
from typing import Any, NoReturn

from warmline.backends.arena import Array
from warmline.backends.distributed.rank import Handle, Loader
from warmline.backends.plan import BackendPlan
from warmline.engine.step import Backend, Outcome, Step
from warmline.errors import EngineError, InputError, LoadError
from warmline.lora.adapter import Adapter
from warmline.program.ops import CacheGroup
from warmline.program.vision import Tile

POLL_SECONDS = 0.5  # between health checks, while a call is under way
SILENT_SECONDS = 5  # a rank that answers no health check for this long is taken for dead
LOADING_SILENT_SECONDS = 120  # the same, while it loads
STALLED_SECONDS = 8  # a step with no all-gather for this long is taken to have hung


class DistributedBackend(Backend):
    """It reads and writes blocks in the unsharded layout, so any number of ranks shares a cache."""

    def __init__(
        self, launch: Callable[[], list[Handle]], loader: Loader, plans: Sequence[BackendPlan]
    ) -> None:
        self._launch, self._loader, self._plans = launch, loader, plans
        self._byte_ranges = [
            [plan.blocks[group].byte_ranges(plan.whole_blocks[group]) for plan in plans]
            for group in CacheGroup
        ]
        self._ranks: list[Handle] = []
        self._adapters: dict[int, Adapter] = {}  # for a restart to load again
        self._changing_adapters = threading.Lock()
        self._submitted: list[list[Future[Any]]] = []
        self._is_closed = True
        self._fingerprint = b""
        self.restart()

    @property
    def fingerprint(self) -> bytes:
        return self._fingerprint

    @property
    def is_lost(self) -> bool:
        return self._is_closed or any(rank.has_died for rank in self._ranks)

    def restart(self) -> dict[int, Exception]:
        with self._changing_adapters:
            self.close()
            self._submitted.clear()
            self._ranks = ranks = self._launch()
            try:
                self._load(ranks)
                lost = self._load_adapters_again()
            except BaseException:
                self.close()
                raise
            self._is_closed = False
            return lost

    def close(self) -> None:
        self._is_closed = True
        for rank in self._ranks:
            rank.kill()

    def block_bytes(self, group: CacheGroup) -> int:
        return self._plans[0].whole_blocks[group].size

    def read_block(self, group: CacheGroup, block: int) -> bytes | None:
        if self._is_closed:
            return None
        whole, ranks = bytearray(self.block_bytes(group)), self._ranks
        try:
            calls = [rank.call("read_block", group, block) for rank in ranks]
            for call, byte_ranges in zip(calls, self._byte_ranges[group], strict=True):
                own = memoryview(call.result(STALLED_SECONDS))
                for byte_range in byte_ranges:
                    whole[byte_range.whole] = own[byte_range.own]
        except (ConnectionError, TimeoutError, ValueError):
            return None
        return bytes(whole)

    def write_block(self, group: CacheGroup, block: int, contents: memoryview) -> None:
        calls = []
        for rank, plan, byte_ranges in zip(
            self._ranks, self._plans, self._byte_ranges[group], strict=True
        ):
            own = bytearray(plan.blocks[group].size)
            for byte_range in byte_ranges:
                own[byte_range.own] = contents[byte_range.whole]
            calls.append(rank.call("write_block", group, block, own))
        self._watch(calls)

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        with self._changing_adapters:
            with suppress(ConnectionError):  # then the restart loads it
                self._call_all("load_adapter", slot, adapter)
            self._adapters[slot] = adapter

    def drop_adapter(self, slot: int) -> None:
        with self._changing_adapters, suppress(ConnectionError):
            self._adapters.pop(slot, None)
            self._call_all("drop_adapter", slot)

    def load_tower(self) -> None:
        """The first rank alone runs it. Steps bring its embeddings to all."""
        self._results([self._ranks[0].call("load_tower")], LOADING_SILENT_SECONDS)

    def encode(self, tile: Tile | None, seconds: float) -> Array | None:
        call = self._ranks[0].call("encode", tile, seconds)
        embeddings: Array | None = self._results([call], SILENT_SECONDS)[0]
        return embeddings

    def submit(self, step: Step) -> None:
        self._submitted.append([rank.call("run", step) for rank in self._ranks])

    def result(self) -> list[Outcome]:
        calls = self._submitted.pop(0)
        self._watch(calls)
        outcomes: list[Outcome] = calls[0].result()
        return outcomes

    def interrupt(self) -> None:
        if self._submitted:
            self._ranks[0].call("interrupt")

    def _load(self, ranks: list[Handle]) -> None:
        try:
            found = set(
                self._results(
                    [r.call("load", self._loader, r.info) for r in ranks], LOADING_SILENT_SECONDS
                )
            )
        except ConnectionError as error:
            raise LoadError(f"a rank died while it was loading: {error}") from error
        if len(found) > 1 or self._fingerprint not in (b"", *found):
            raise LoadError("the ranks don't all have the same model files")
        (self._fingerprint,) = found

    def _load_adapters_again(self) -> dict[int, Exception]:
        lost: dict[int, Exception] = {}
        for slot, adapter in list(self._adapters.items()):
            try:
                self._call_all("load_adapter", slot, adapter)
            except InputError as error:
                lost[slot] = error
                del self._adapters[slot]
        return lost

    def _call_all(self, method: str, *arguments: object) -> None:
        self._results([rank.call(method, *arguments) for rank in self._ranks], SILENT_SECONDS)

    def _results(self, calls: list[Future[Any]], timeout: float) -> list[Any]:
        """Raises the first failure without waiting for the rest, which may be waiting for it."""
        while True:
            done, waiting = wait(calls, POLL_SECONDS, FIRST_EXCEPTION)
            results = [call.result() for call in calls if call in done]
            if not waiting:
                return results
            if wait([rank.call("progress") for rank in self._ranks], timeout).not_done:
                self.close()
                raise ConnectionError(f"it has not answered for {timeout} seconds")

    def _watch(self, calls: list[Future[Any]]) -> None:
        """Waits for them all. One rank's failure would leave the others waiting for ever."""
        progress, advanced = -1, time.monotonic()
        while True:
            is_over = not wait(calls, POLL_SECONDS, FIRST_EXCEPTION).not_done
            self._check(calls)
            if is_over:
                return
            answers = [rank.call("progress") for rank in self._ranks]
            wait(answers, SILENT_SECONDS, FIRST_EXCEPTION)
            self._check(answers)
            if silent := [index for index, answer in enumerate(answers) if not answer.done()]:
                self._give_up(f"rank {silent[0]} has not answered for {SILENT_SECONDS} seconds")
            counts = [answer.result() for answer in answers]
            if sum(counts) != progress or len(counts) == 1:  # a lone rank has no all-gathers
                progress, advanced = sum(counts), time.monotonic()
            elif time.monotonic() - advanced > STALLED_SECONDS:
                self._give_up(
                    f"rank {counts.index(min(counts))} has hung for {STALLED_SECONDS} seconds"
                )

    def _check(self, calls: list[Future[Any]]) -> None:
        for index, call in enumerate(calls):
            if call.done() and (error := call.exception()):
                verb = "died" if isinstance(error, ConnectionError) else "failed"
                self._give_up(f"rank {index} {verb} ({error})")

    def _give_up(self, reason: str) -> NoReturn:
        self.close()
        raise EngineError(f"{reason}; the ranks are being restarted")
