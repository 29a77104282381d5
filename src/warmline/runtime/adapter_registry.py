"""The adapters that requests can name."""

import threading
from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path

from warmline.engine.loop import Engine
from warmline.errors import InputError, NotFoundError
from warmline.lora.adapter import Adapter
from warmline.runtime.loader import ModelPlan


class AdapterRegistry:
    """Thread-safe. A request in flight keeps its `Adapter` even if the name is reassigned."""

    def __init__(self, plan: ModelPlan, engine: Engine) -> None:
        self._plan, self._engine = plan, engine
        self._changing = threading.Lock()
        # Replaced whole, so that readers need no lock.
        self.by_name = {adapter.name: adapter for adapter in plan.adapters}
        self._preload(*plan.adapters)

    def get(self, name: object) -> Adapter | None:
        if name is None:
            return self._plan.default_adapter
        if not isinstance(name, str):
            raise InputError(f"an adapter is given by its name, not as {name!r:.80}")
        if (adapter := self.by_name.get(name)) is None:
            known = ", ".join(self.by_name) or "none"
            raise NotFoundError(f"there is no adapter {name!r:.200}; loaded are: {known:.200}")
        return adapter

    def load(self, name: str, source: str | Path) -> None:
        """Adds or replaces an adapter. On failure, one that already had the name stays."""
        self.add(self._plan.adapter_loader.load(name, source))

    def add(self, adapter: Adapter) -> None:
        name = adapter.name
        with self._changing:
            by_name, replaced = self.by_name | {name: adapter}, self.by_name.get(name)
            self._plan.memory_with(by_name.values())
            self.by_name = by_name
        if replaced:
            self._engine.call(lambda: self._engine.scheduler.lora_slots.retire(replaced))
        self._preload(adapter)

    def unload(self, name: str) -> None:
        with self._changing:
            if name is None or (adapter := self.get(name)) is None:
                raise InputError("name the adapter to unload")
            self.by_name = {n: a for n, a in self.by_name.items() if a is not adapter}
        self._engine.call(lambda: self._engine.scheduler.lora_slots.retire(adapter))

    def _preload(self, *adapters: Adapter) -> None:
        slots = self._engine.scheduler.lora_slots
        for loading in filter(None, self._engine.call(lambda: [*map(slots.preload, adapters)])):
            with suppress(CancelledError):
                loading.exception()  # waits; a failure is left for the first request to report
