"""Runs in the process of a rank on this host, which `mp_executor.py` starts."""

import os
from functools import cache, partial

from warmline.backends.distributed.rank import Rank
from warmline.system.job_thread import JobThread

# Slow methods get threads, so that the rank still answers `progress` and `interrupt` meanwhile.
_THREADS = {"load": "steps", "run": "steps", "load_adapter": "adapters", "drop_adapter": "adapters"}
_THREADS |= {"encode": "steps", "load_tower": "tower"}

_rank = Rank()


def pin(processors: list[int]) -> None:
    """Called before the weights are touched, so that their memory is on these cores' NUMA node."""
    os.sched_setaffinity(0, processors)


def call(method: str, *arguments: object) -> object:
    job = partial(_rank.call, method, *arguments)
    return _thread(_THREADS[method]).submit(job) if method in _THREADS else job()


@cache
def _thread(name: str) -> JobThread:
    return JobThread(f"warmline-{name}")
