"""The process in which chat templates run.

Jinja's sandbox keeps a checkpoint's template from running code, but not from running for ever or
filling the memory. Only a process can be stopped whatever it is doing.
"""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

from warmline.errors import EngineError

WORKER = Path(__file__).with_name("template_worker.py")


class TemplateProcess:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process = _start()
        atexit.register(lambda: _stop(self._process))

    @staticmethod
    def shared() -> "TemplateProcess":
        """It holds no state, so one serves every model. A forked program gets its own."""
        return _belonging_to(os.getpid())

    def ask(self, job: str) -> dict[str, str] | None:
        """None if its time ran out."""
        with self._lock:
            if self._process.poll() is not None:
                _stop(self._process)
                self._process = _start()
            process, answer = self._process, b""
            assert process.stdin and process.stdout
            try:
                with suppress(BrokenPipeError):
                    process.stdin.writelines([job.encode(), b"\n"])
                    process.stdin.flush()
                    answer = process.stdout.readline()
            finally:
                if not answer:  # after Ctrl-C too, or the next job would get this one's answer
                    _stop(process)
        if not answer and process.returncode != -signal.SIGPROF:
            raise EngineError(f"the chat template's process ended with code {process.returncode}")
        return json.loads(answer) if answer else None


@cache
def _belonging_to(pid: int) -> TemplateProcess:
    return TemplateProcess()


def _start() -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        (sys.executable, "-S", "-P", WORKER),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        start_new_session=True,  # out of Ctrl-C's reach; it ends when its input does
    )


def _stop(process: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), process:
        process.kill()
