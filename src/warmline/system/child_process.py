"""Calls a module's functions in another process: a tensor-parallel rank, or a sandbox."""

import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from warmline.system.job_thread import JobThread

_CHILD_MAIN = Path(__file__).with_name("child_main.py")


class ChildProcess:
    """Speaks `multiprocessing.connection`'s protocol. Calls may overlap, from any thread.

    It is not a `multiprocessing.Process`, which would run the user's script a second time.
    """

    def __init__(
        self, module: Path, python_flags: Sequence[str] = (), shared_files: Sequence[int] = ()
    ) -> None:
        ours, theirs = socket.socketpair()
        start = partial(
            subprocess.Popen[bytes],
            [sys.executable, "-P", *python_flags, _CHILD_MAIN, module, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=(theirs.fileno(), *shared_files),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # out of Ctrl-C's reach; it ends when its socket closes
        )
        # A child that has hung reads nothing, and must not block whoever calls it.
        self._sender = JobThread("warmline-child-sender")
        with theirs, ExitStack() as on_failure:
            on_failure.callback(ours.close)
            on_failure.callback(self._sender.close)
            # Linux kills the child when the thread that started it ends, as the caller's may.
            self._process = self._sender.submit(start).result()
            on_failure.pop_all()
        self.pid = self._process.pid
        self._connection = Connection(ours.detach())
        self._calls: dict[int, Future[Any]] = {}
        self._numbers, self._lock = count(), threading.Lock()
        self._death: ConnectionError | None = None
        threading.Thread(target=self._receive, name="warmline-child", daemon=True).start()

    @property
    def exit_status(self) -> int | None:
        """None while it runs, and negative if a signal ended it."""
        return self._process.poll()

    def call(self, function: str, *arguments: object) -> Future[Any]:
        """Gives what the function returns or raises, or a ConnectionError if the child dies."""
        number, future = next(self._numbers), Future[Any]()
        message = pickle.dumps((number, function, arguments))
        with self._lock:
            if self._death:
                future.set_exception(self._death)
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
                self._settle(*self._connection.recv())
        with self._lock:
            self._death = ConnectionError(f"its process ended with status {self._process.wait()}")
        for future in self._calls.values():
            future.set_exception(self._death)
        self._sender.close()
        self._connection.close()

    def _settle(self, number: int, result: object, error: Exception | None) -> None:
        future = self._calls.pop(number)
        future.set_exception(error) if error else future.set_result(result)
