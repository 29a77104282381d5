"""A thread that does jobs in order."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")


class JobThread:
    """Not an executor, which refuses jobs once the main thread has ended."""

    def __init__(self, name: str) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put(lambda: settle(future, job))
        return future

    def flush(self) -> None:
        done = threading.Event()
        self._jobs.put(done.set)
        while self._thread.is_alive() and not done.wait(0.1):
            pass

    def close(self) -> None:
        """Waits for the jobs that are queued."""
        self._jobs.put(None)
        if threading.current_thread() is not self._thread:  # a finalizer may run on that thread
            self._thread.join()

    def _run(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # which may hold the last reference to a closed model's memory


def settle(future: Future[T], job: Callable[[], T]) -> None:
    """Runs the job, and gives the future its result or its exception."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)
