"""Ranks as child processes, which share a file that has no name and so can't be left behind."""

import pickle
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from warmline.backends.distributed.rank import Handle
from warmline.backends.plan import RankInfo
from warmline.system.job_thread import JobThread
from warmline.system.machine import divide_processors, usable_cores

_MEMORY_FOLDER = Path("/dev/shm")


def launch(ranks: int) -> list[Handle]:
    cores = max(1, usable_cores() // ranks)
    with tempfile.TemporaryFile(dir=_MEMORY_FOLDER if _MEMORY_FOLDER.is_dir() else None) as shared:
        file = shared.fileno()
        return [
            _Child(RankInfo(rank, ranks, file, f"file:///dev/fd/{file}", cores), file, processors)
            for rank, processors in enumerate(divide_processors(ranks))
        ]


class _Child:
    def __init__(self, place: RankInfo, shared_file: int, processors: list[int]) -> None:
        self.place = place
        ours, theirs = socket.socketpair()
        with theirs:
            # Not multiprocessing, which would run the user's script again. A session of its own
            # keeps Ctrl-C for the driver.
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "warmline.backends.distributed.child",
                    *map(str, [theirs.fileno(), *processors]),
                ],
                stdin=subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), shared_file),
                start_new_session=True,
            )
        self._connection = Connection(ours.detach())
        self._calls: dict[int, Future[Any]] = {}
        self._numbers, self._lock = count(), threading.Lock()
        self._end: ConnectionError | None = None
        # A rank that has hung reads nothing, and must not hold up whoever calls it.
        self._sender = JobThread("warmline-rank-sender")
        threading.Thread(target=self._receive, name="warmline-rank", daemon=True).start()

    @property
    def has_died(self) -> bool:
        return self._end is not None

    def call(self, method: str, *arguments: object) -> Future[Any]:
        number, future = next(self._numbers), Future[Any]()
        message = pickle.dumps((number, method, arguments))
        with self._lock:
            if self._end:
                future.set_exception(self._end)
            else:
                self._calls[number] = future
                self._sender.submit(lambda: self._connection.send_bytes(message))
        return future

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def _receive(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                number, result, error = self._connection.recv()
                future = self._calls.pop(number)
                future.set_exception(error) if error else future.set_result(result)
        with self._lock:
            self._end = ConnectionError(f"its process ended with status {self._process.wait()}")
        for future in self._calls.values():
            future.set_exception(self._end)
        self._sender.close()
        self._connection.close()
