"""What a driver can ask of a rank, and how it reaches one."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

from warmline.backends.plan import LocalBackend, RankInfo
from warmline.engine.step import Outcome, Step

Loader = Callable[[RankInfo], LocalBackend]


class Rank:
    """Lives in the rank's process. Calls may overlap, but only `progress` precedes `load`."""

    def load(self, loader: Loader, info: RankInfo) -> bytes:
        self._backend, self._is_first = loader(info), info.rank == 0
        return self._backend.fingerprint

    def run(self, step: Step) -> list[Outcome]:
        self._backend.submit(step)
        outcomes = self._backend.result()
        return outcomes if self._is_first else []  # every rank samples the same tokens

    def progress(self) -> int:
        return self._backend.progress if hasattr(self, "_backend") else 0

    def call(self, method: str, *arguments: object) -> Any:
        """A method of this class, or else one of the backend's."""
        return getattr(self if hasattr(self, method) else self._backend, method)(*arguments)


class Handle(Protocol):
    """The driver's handle on one rank."""

    info: RankInfo

    @property
    def has_died(self) -> bool:
        """As far as is known without asking."""

    def call(self, method: str, *arguments: object) -> Future[Any]:
        """Fails with a ConnectionError if the rank has died."""

    def kill(self) -> None: ...
