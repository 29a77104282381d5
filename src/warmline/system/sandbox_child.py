"""Runs in a `Sandbox`'s process: sets its limits, and calls the sandboxed module."""

import json
import os
import resource
import signal
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from types import ModuleType

_module = ModuleType("sandboxed")


def start(file: str, max_bytes: int) -> None:
    SourceFileLoader(_module.__name__, file).exec_module(_module)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # a lower limit is in force, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for stream in (1, 2):  # where libraries print, and a crash is reported
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


def run(function: str, seconds: float, arguments: bytes) -> object:
    try:
        decoded = json.loads(arguments)
        # The signal ends this process, even in the middle of one long native call.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            return getattr(_module, function)(*decoded)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    except MemoryError:
        raise
    except BaseException as error:  # a panic in Rust is no Exception
        raise RuntimeError(str(error)[:2000] or type(error).__name__) from None
