"""Calls a worker module's functions in a process with limits on its time and memory.

Only a process can be stopped whatever it is doing, and can crash without taking the engine along.
"""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from warmline.errors import EngineError

MAX_MEMORY_BYTES = 2**29

_CHILD = Path(__file__).with_name("sandbox_child.py")
# How native code ends when its stack overflows, or an allocation fails.
_OUT_OF_MEMORY = (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT)


class WorkerError(Exception):
    """The function raised. This has its message."""


class OverLimit(Exception):
    """The message says which, and follows the name of what was run."""


class Sandbox:
    """Workers hold no state, so one process serves every model. A forked program gets its own.

    A worker imports nothing of Warmline, so that it starts quickly.
    """

    def __init__(self, worker: Path) -> None:
        self._worker = worker
        self._process: subprocess.Popen[bytes] | None
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        atexit.register(self._stop)

    def start(self) -> None:
        """Ahead of the first call. Does not wait for it to be ready."""
        with self._lock:
            self._running()

    def call(self, function: str, seconds: float, *arguments: object) -> str:
        """Arguments travel as JSON. Seconds are the processor's, so a busy machine adds none."""
        job, answer = json.dumps([function, seconds, arguments], default=dict).encode(), b""
        with self._lock:
            process = self._running()
            assert process.stdin and process.stdout
            try:
                with suppress(BrokenPipeError):
                    process.stdin.writelines([job, b"\n"])
                    process.stdin.flush()
                    answer = process.stdout.readline()
            finally:
                if not answer:  # after Ctrl-C too, or the next call would get this one's answer
                    self._stop()
        match json.loads(answer) if answer else process.returncode:
            case {"result": str(result)}:
                return result
            case {"error": message}:
                raise WorkerError(message)
            case code if code == "out of memory" or code in _OUT_OF_MEMORY:
                raise OverLimit(f"needs more than {MAX_MEMORY_BYTES:,} bytes of memory")
            case code if code == -signal.SIGPROF:
                raise OverLimit(f"runs for more than {seconds:.1f} seconds")
        raise EngineError(f"{self._worker.name} ended with code {process.returncode}")

    def _running(self) -> "subprocess.Popen[bytes]":
        if not self._process or self._process.poll() is not None:
            self._stop()
            self._process = subprocess.Popen(
                (sys.executable, "-S", "-P", _CHILD, str(MAX_MEMORY_BYTES), self._worker),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,  # out of Ctrl-C's reach; it ends when its input does
            )
        return self._process

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(BrokenPipeError), process:
                process.kill()

    def _forget(self) -> None:
        self._lock, self._process = threading.Lock(), None
