"""A ticket lock. Python's own lock lets a busy thread take it again ahead of those that wait."""

import threading


class FairLock:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._issued = self._serving = 0

    @property
    def is_taken(self) -> bool:
        return self._issued > self._serving

    def __enter__(self) -> None:
        with self._changed:
            ticket, self._issued = self._issued, self._issued + 1
            while self._serving != ticket:
                self._changed.wait()

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._serving += 1
            self._changed.notify_all()
