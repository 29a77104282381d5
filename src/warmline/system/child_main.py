"""The program that `ChildProcess` starts. Its arguments are a module's file, and a socket.

It imports nothing of Warmline, so that a sandbox starts quickly.
"""

import ctypes
import os
import signal
import sys
import threading
from concurrent.futures import Future
from functools import partial
from importlib.machinery import SourceFileLoader
from multiprocessing.connection import Connection
from types import ModuleType

PR_SET_PDEATHSIG = 1


def serve(module: ModuleType, connection: Connection) -> None:
    """Answers calls in order. A function that returns a Future is answered when that is done."""
    sending = threading.Lock()

    def reply(number: int, result: object, error: BaseException | None) -> None:
        with sending:
            connection.send((number, result, error))

    def reply_later(number: int, done: Future[object]) -> None:
        reply(number, None if done.exception() else done.result(), done.exception())

    while True:
        number, function, arguments = connection.recv()
        try:
            result = getattr(module, function)(*arguments)
        except Exception as error:
            reply(number, None, error)
        else:
            if isinstance(result, Future):
                result.add_done_callback(partial(reply_later, number))
            else:
                reply(number, result, None)


if __name__ == "__main__":
    if sys.platform == "linux":  # a stopped or hung process would never see its socket close
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    served = ModuleType("served")
    SourceFileLoader(served.__name__, sys.argv[1]).exec_module(served)
    try:
        serve(served, Connection(int(sys.argv[2])))
    except (EOFError, ConnectionError):
        os._exit(0)  # the parent has gone, and other threads may be waiting for ever
