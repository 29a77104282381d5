"""The program that `Confined` starts: a line of JSON in, and a line out.

Its arguments are the most bytes that it may take, and the worker's file.
"""

import json
import os
import resource
import signal
import sys
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from types import ModuleType


def serve(most_bytes: int, file: str) -> None:
    worker = ModuleType("worker")
    SourceFileLoader(worker.__name__, file).exec_module(worker)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # a lower limit is in force, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (most_bytes, most_bytes))
    for ending in (signal.SIGPROF, signal.SIGPIPE):
        signal.signal(ending, signal.SIG_DFL)
    with os.fdopen(os.dup(1), "w") as answers:
        for stream in (1, 2):  # where libraries print, and a crash is reported
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        for line in sys.stdin:
            print(_answer(worker, line), file=answers, flush=True)


def _answer(worker: ModuleType, line: str) -> str:
    try:
        function, seconds, arguments = json.loads(line)
        # The signal ends this process, even in the middle of one long operation.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            result = getattr(worker, function)(*arguments)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        return json.dumps({"result": result})
    except MemoryError:
        return json.dumps("out of memory")
    except BaseException as error:  # a panic in Rust is no Exception
        return json.dumps({"error": str(error)[:2000] or type(error).__name__})


if __name__ == "__main__":
    serve(int(sys.argv[1]), sys.argv[2])
