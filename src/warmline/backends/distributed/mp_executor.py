"""Ranks as child processes on this host, which share memory through an unnamed file."""

import tempfile
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from warmline.backends.distributed.rank import Handle
from warmline.backends.plan import RankInfo
from warmline.system.child_process import ChildProcess
from warmline.system.machine import divide_processors, usable_cores

_MEMORY_FOLDER = Path("/dev/shm")
_RANK_MODULE = Path(__file__).with_name("mp_rank.py")


def launch(ranks: int) -> list[Handle]:
    cores = max(1, usable_cores() // ranks)
    with tempfile.TemporaryFile(dir=_MEMORY_FOLDER if _MEMORY_FOLDER.is_dir() else None) as shared:
        file = shared.fileno()
        return [
            _LocalRank(RankInfo(rank, ranks, file, f"file:///dev/fd/{file}", cores), file, cpus)
            for rank, cpus in enumerate(divide_processors(ranks))
        ]


class _LocalRank:
    def __init__(self, info: RankInfo, shared_file: int, processors: list[int]) -> None:
        self.info = info
        self._process = ChildProcess(_RANK_MODULE, shared_files=[shared_file])
        if processors:
            self._process.call("pin", processors)

    @property
    def has_died(self) -> bool:
        return self._process.exit_status is not None

    def call(self, method: str, *arguments: object) -> Future[Any]:
        return self._process.call("call", method, *arguments)

    def kill(self) -> None:
        self._process.kill()
