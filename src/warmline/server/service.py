"""All that a server's routes share, for as long as it runs."""

import logging
import math
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from warmline.backends.memory import MemoryBudget
from warmline.errors import InputError, StorageError
from warmline.runtime.host import Host
from warmline.runtime.loaded_model import LoadedModel
from warmline.runtime.model_files import ModelFiles
from warmline.runtime.options import Options
from warmline.server.background import BackgroundResponses
from warmline.server.catalog import Catalog, ServedModel
from warmline.server.metrics import Metrics
from warmline.server.model_pool import ModelPool
from warmline.server.preparation import PreparationPools
from warmline.storage.disk_cache import DiskCache
from warmline.storage.transcripts import Transcripts
from warmline.system.machine import free_memory

logger = logging.getLogger("warmline")

EXPIRY_SWEEP_SECONDS = 60


@dataclass(frozen=True)
class ServiceConfig:
    models: Sequence[ServedModel]  # with none, all that are on disk
    options: Options  # for the state folder, and for models that are found or pulled
    lora_dir: Path | None = None
    max_memory: int | None = None  # bytes; None for what is free at the start
    max_loaded_models: int | None = None
    keep_alive: float = math.inf  # seconds that an idle model stays loaded
    truncate: bool = False
    enable_model_admin: bool = False
    response_ttl: float | None = None  # seconds

    @classmethod
    def of(cls, model: str, options: Options) -> "ServiceConfig":
        return cls([ServedModel(model, [model], options)], options)


class Service:
    def __init__(
        self,
        config: ServiceConfig,
        transcripts: Transcripts | None = None,
        disk: DiskCache | None = None,
    ) -> None:
        self.config, self.started = config, int(time.time())
        self.catalog = Catalog(config.models, config.options)
        is_shared = len(config.models) != 1 and config.max_loaded_models != 1
        budget = MemoryBudget(config.max_memory or free_memory(), is_shared)
        self.host = Host(config.options, transcripts, disk, budget)
        self.pool = ModelPool(self.host, config.max_loaded_models, config.keep_alive)
        self.background = BackgroundResponses(self.host.sessions)
        self.preparation = PreparationPools()
        self.metrics = Metrics(self.host, self.pool, self.preparation, config.options)
        for model in config.models:
            self.metrics.add_model(model)
        self._closing = threading.Event()
        self._sweeper = threading.Thread(target=self._expire_responses, daemon=True)
        self._sweeper.start()

    def start(self) -> LoadedModel | None:
        """Loads a lone model. Of several it only downloads each, and one's fault stops no other."""
        if len(self.config.models) == 1:
            return self.pool.preload(self.config.models[0])
        for model in self.config.models:
            try:
                ModelFiles.find(model.source, model.options).downloaded()
            except (InputError, OSError) as error:
                logger.error("requests for %s will fail: %s", model.name, error)
        return None

    @property
    def is_healthy(self) -> bool:
        return all(each.loaded.engine.is_running for each in self.pool.loaded if each.loaded)

    def close(self) -> None:
        self._closing.set()
        self._sweeper.join()
        self.pool.close()
        self.host.close()

    def _expire_responses(self) -> None:
        ttl = self.config.response_ttl
        while ttl:
            try:
                self.host.sessions.expire_responses(ttl)
            except StorageError as error:
                logger.warning("old responses can't be deleted: %s", error)
            if self._closing.wait(min(ttl / 2, EXPIRY_SWEEP_SECONDS)):
                return
