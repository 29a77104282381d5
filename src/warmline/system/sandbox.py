"""Calls a module's functions in a child process with limits on its time and memory.

Only a process can be stopped whatever it is doing, and can crash without taking the engine along.
"""

import atexit
import json
import os
import signal
import threading
from pathlib import Path

from warmline.errors import EngineError
from warmline.system.child_process import ChildProcess

MAX_MEMORY_BYTES = 2**29

_CHILD = Path(__file__).with_name("sandbox_child.py")
# How native code ends when its stack overflows, or an allocation fails.
_OUT_OF_MEMORY = (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT)


class SandboxError(Exception):
    """The sandboxed function raised an exception, whose message this has."""


class OverLimit(Exception):
    """The message says which limit, and reads on from the name of what was run."""


class Sandbox:
    """The module holds no state, so one process serves every model. A forked program gets its own.

    The module must import nothing of Warmline, so that it starts quickly.
    """

    def __init__(self, module: Path) -> None:
        self._module = module
        self._child: ChildProcess | None
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self._stop)

    def start(self) -> None:
        """Starts the process ahead of the first call. Does not wait for it to be ready."""
        with self._lock:
            self._running()

    def call(self, function: str, seconds: float, *arguments: object) -> str:
        """Arguments must be of JSON's types. `seconds` is CPU time, so a busy machine adds none."""
        encoded = json.dumps(arguments, default=dict).encode()
        too_large = OverLimit(f"needs more than {MAX_MEMORY_BYTES:,} bytes of memory")
        with self._lock:
            child = self._running()
            answer = child.call("run", function, seconds, encoded)
            try:
                result: str = answer.result()
                return result
            except RuntimeError as error:
                raise SandboxError(str(error)) from None
            except MemoryError:
                raise too_large from None
            except ConnectionError:
                status = child.exit_status
            finally:
                if not answer.done():  # after Ctrl-C; the next call must not wait behind this one
                    self._stop()
        if status in _OUT_OF_MEMORY:
            raise too_large
        if status == -signal.SIGPROF:
            raise OverLimit(f"runs for more than {seconds:.1f} seconds")
        raise EngineError(f"{self._module.name} ended with code {status}")

    def _running(self) -> ChildProcess:
        if not self._child or self._child.exit_status is not None:
            self._child = ChildProcess(_CHILD, python_flags=["-S"])  # no site hooks, which are slow
            self._child.call("start", str(self._module), MAX_MEMORY_BYTES)
        return self._child

    def _stop(self) -> None:
        if self._child:
            self._child.kill()

    def _reset(self) -> None:
        self._lock, self._child = threading.Lock(), None
