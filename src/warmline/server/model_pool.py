"""Loads models as they are asked for, and unloads idle ones, least recently used first.

A request holds a lease on its model, which is never unloaded under it. Models load one at a time,
in the order asked. When only busy models could make room, they are drained: new requests for them
wait, so that no model starves. All of this runs on the event loop, and so needs no locks.
"""

import asyncio
import gc
import logging
import math
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from warmline.backends.memory import MARGIN, MemoryPlan
from warmline.errors import EngineError, InputError
from warmline.runtime.host import Host
from warmline.runtime.loaded_model import LoadedModel
from warmline.runtime.loader import ModelPlan
from warmline.server.catalog import ServedModel
from warmline.server.failures import Failure

logger = logging.getLogger("warmline")

TOKENIZER_BYTES_PER_TOKEN = 1000  # roughly, with the grammar engine's tables


@dataclass(eq=False)
class Resident:
    """One stay of a model in memory, from the first request that waits for it."""

    model: ServedModel
    keep_alive: float
    size: int = 0  # bytes of the budget
    leases: int = 0
    last_used: float = field(default_factory=time.time)
    is_draining: bool = False
    is_superseded: bool = False  # it goes once idle, to be loaded with the other runner
    loaded: LoadedModel | None = None
    failure: Failure | None = None
    expiry: asyncio.TimerHandle | None = None

    @property
    def expires_at(self) -> float:
        return (time.time() if self.leases else self.last_used) + self.keep_alive


class ModelPool:
    def __init__(self, host: Host, max_models: int | None, keep_alive: float) -> None:
        self.residents: dict[ServedModel, Resident] = {}  # loaded, or waiting to be
        self.loads = 0
        self._host, self._max_models, self._keep_alive = host, max_models or math.inf, keep_alive
        self._budget = host.budget.size - MARGIN if host.budget else math.inf
        self._loading, self._changed = asyncio.Lock(), asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        # One plan at a time: each reads a tokenizer, and must leave threads for storing turns.
        self._describing = ThreadPoolExecutor(1, "warmline-describe")
        self._unloading = 0
        self._shutdown: Failure | None = None

    @property
    def loaded(self) -> list[Resident]:
        return [resident for resident in list(self.residents.values()) if resident.loaded]

    def preload(self, model: ServedModel) -> LoadedModel:
        """Before serving begins. Unlike a request's, its errors are raised as they are."""
        plan, resident = self._plan(model), self._new_resident(model)
        resident.size = _footprint(plan, plan.memory)
        return self._install(resident, LoadedModel(plan, model.options, host=self._host))

    async def acquire(
        self, model: ServedModel, wants_vectors: bool | None = None
    ) -> tuple[Resident, LoadedModel]:
        """Waits until the model is loaded. Follow it with `release`.

        `wants_vectors` is False if the caller needs text, and None if it needs neither.
        """
        while True:
            resident, loaded = await self._acquire(model, wants_vectors)
            if not model.does_both or wants_vectors in (None, loaded.plan.pools):
                return resident, loaded
            resident.is_superseded = True
            self.release(resident)

    async def _acquire(
        self, model: ServedModel, wants_vectors: bool | None
    ) -> tuple[Resident, LoadedModel]:
        while (resident := self.residents.get(model)) and (
            resident.is_draining or resident.is_superseded
        ):
            await self._wait()
        if not resident:
            if model.does_both:
                runner = "generate" if wants_vectors is False else "auto"
                model.options = replace(model.options, runner=runner)
            resident = self._new_resident(model)
            self._keep(asyncio.create_task(self._load(resident)))
        self.hold(resident)
        try:
            while not resident.loaded:
                if resident.failure:
                    raise resident.failure
                await self._wait()
        except BaseException:
            self.release(resident)
            raise
        return resident, resident.loaded

    async def plan_of(self, model: ServedModel) -> ModelPlan:
        """Without loading it."""
        if model.loaded:
            return model.loaded.plan
        return await asyncio.wrap_future(self._describing.submit(self._plan, model))

    def hold(self, resident: Resident) -> None:
        resident.leases += 1
        if resident.expiry:
            resident.expiry.cancel()

    def release(self, resident: Resident) -> None:
        resident.leases -= 1
        resident.last_used = time.time()
        if not resident.leases:
            self._start_expiry(resident)
            self._notify()

    def expire(self, model: ServedModel) -> None:
        """Unloads it as soon as it is idle."""
        if resident := self.residents.get(model):
            resident.keep_alive = 0
            self._start_expiry(resident)

    async def resize(self, resident: Resident, plan: ModelPlan, memory: MemoryPlan) -> None:
        """For an adapter. It can't wait for busy models, which may be waiting for this one."""
        before, resident.size = resident.size, _footprint(plan, memory)
        victims = self._victims(resident)
        is_short = sum(r.size for r in self.residents.values() if r not in victims) > self._budget
        if any(victim.leases for victim in victims) or (is_short and self._loading.locked()):
            resident.size = before
            raise Failure(503, "other models are using the memory for this; try again shortly")
        for victim in victims:
            self._unload(victim)
        while self._unloading:
            await self._wait()

    def fail_all(self, error: Exception) -> None:
        self._shutdown = Failure.of(error)
        self._notify()
        for resident in self.loaded:
            if resident.loaded:
                resident.loaded.engine.fail_all(error)

    def close(self) -> None:
        """Once the event loop has stopped."""
        self._describing.shutdown(cancel_futures=True)
        for resident in self.residents.values():
            if resident.loaded:
                resident.loaded.close()

    def _new_resident(self, model: ServedModel) -> Resident:
        keep_alive = self._keep_alive if model.keep_alive is None else model.keep_alive
        self.residents[model] = Resident(model, keep_alive)
        return self.residents[model]

    def _plan(self, model: ServedModel) -> ModelPlan:
        budget = None if _is_off_host(model) else self._host.budget
        return ModelPlan(model.source, model.options, budget=budget)

    async def _load(self, resident: Resident) -> None:
        model = resident.model
        try:
            async with self._loading:
                if _is_off_host(model):  # its plan measures the memory that is free there
                    await self._make_room(resident)
                plan = await asyncio.to_thread(self._plan, model)
                plan.memory.check()  # so that nothing is unloaded for a model that can never fit
                await self._make_room(resident, _footprint(plan, plan.memory))
                loaded = await asyncio.to_thread(LoadedModel, plan, model.options, host=self._host)
                self._install(resident, loaded)
                self._start_expiry(resident)
        except Failure as failure:
            resident.failure = failure
        except Exception as error:
            is_explained = isinstance(error, InputError | EngineError | OSError)
            message = f"the model {model.name!r} can't be loaded: {error}"
            logger.error("%s", message, exc_info=not is_explained)
            resident.failure = Failure(500, message, "model_not_loaded")
        finally:
            if not resident.loaded and self.residents.get(model) is resident:
                del self.residents[model]
            self._notify()

    def _install(self, resident: Resident, loaded: LoadedModel) -> LoadedModel:
        resident.loaded = resident.model.loaded = loaded
        resident.model.context_length = loaded.model_config.context_length
        resident.model.does_both |= loaded.plan.could_generate
        self.loads += 1
        logger.info("loaded %s", resident.model.name)
        return loaded

    async def _make_room(self, new: Resident, size: int = 0) -> None:
        try:
            while new.leases:
                victims = self._victims(new, size)
                if not (victims or self._unloading):
                    new.size = size
                    return
                was_draining = [other for other in self.loaded if other.is_draining]
                for other in self.loaded:
                    other.is_draining = other in victims
                    if other.is_draining and not other.leases:
                        self._unload(other)
                if any(not other.is_draining for other in was_draining):
                    self._notify()
                await self._wait()
            raise Failure(503, f"no request waits for {new.model.name!r} any more")
        finally:
            for other in self.loaded:
                other.is_draining = False
            self._notify()

    def _victims(self, new: Resident, added_size: int = 0) -> list[Resident]:
        """The models that must go before `new` fits: idle ones first."""
        others = [other for other in self.loaded if other is not new]
        # One that is draining stays the choice, or busy models would take turns and none empty.
        others.sort(key=lambda other: (other.leases > 0, not other.is_draining, other.last_used))
        victims = [other for other in others if _fills_device(other.model, new.model)]
        others = [other for other in others if other not in victims]
        used = added_size + sum(r.size for r in self.residents.values() if r not in victims)
        while others and (used > self._budget or len(others) >= self._max_models):
            victims.append(others.pop(0))
            used -= victims[-1].size
        return victims

    def _start_expiry(self, resident: Resident) -> None:
        if resident.expiry:
            resident.expiry.cancel()
        seconds = 0 if resident.is_superseded else resident.keep_alive
        if resident.leases or seconds == math.inf:
            return
        if seconds:
            resident.expiry = asyncio.get_running_loop().call_later(seconds, self._unload, resident)
        else:
            self._unload(resident)

    def _unload(self, resident: Resident) -> None:
        if not (loaded := resident.loaded):
            return
        model = resident.model
        # Adapters that were loaded while serving come back with it.
        adapters = {name: adapter.pinned for name, adapter in loaded.adapters.by_name.items()}
        model.options = replace(model.options, lora_modules=adapters)
        resident.loaded = model.loaded = None
        del self.residents[model]
        self._unloading += 1
        self._keep(asyncio.create_task(self._close(model, loaded)))

    async def _close(self, model: ServedModel, loaded: LoadedModel) -> None:
        try:
            await asyncio.to_thread(loaded.close)  # which waits for its blocks to reach the disk
            del loaded
            await asyncio.to_thread(gc.collect)  # an engine and its parts refer to each other
            logger.info("unloaded %s", model.name)
        finally:
            self._unloading -= 1
            self._notify()

    def _keep(self, task: asyncio.Task[None]) -> None:
        """The event loop holds only weak references to its tasks."""
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _wait(self) -> None:
        if not self._shutdown:
            await self._changed.wait()
        if self._shutdown:
            raise self._shutdown

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()


def _footprint(plan: ModelPlan, memory: MemoryPlan) -> int:
    """The plan's margin is for the process, which the budget has allowed for once."""
    tokenizer = TOKENIZER_BYTES_PER_TOKEN * plan.model_config.vocabulary
    return tokenizer + (memory.total - MARGIN if plan.budget else 0)


def _is_off_host(model: ServedModel) -> bool:
    return model.options.device == "cuda" or model.options.distributed_executor_backend == "ray"


def _fills_device(loaded: ServedModel, new: ServedModel) -> bool:
    """On a GPU, a KV cache of no stated size takes nearly all that is free."""
    is_unbounded = loaded.options.kv_cache_memory_bytes is None
    return is_unbounded and loaded.options.device == new.options.device == "cuda"
