"""A local rank's process. Its arguments are its socket, then the processors that it is to use."""

import os
import sys
import threading
from functools import partial
from multiprocessing.connection import Connection

from warmline.backends.distributed.rank import Rank
from warmline.system.job_thread import JobThread


def serve(connection: Connection) -> None:
    rank, sending = Rank(), threading.Lock()
    steps, adapters = JobThread("warmline-steps"), JobThread("warmline-adapters")
    slow = {"load": steps, "run": steps, "load_adapter": adapters, "drop_adapter": adapters}

    def answer(number: int, method: str, arguments: tuple[object, ...]) -> None:
        try:
            reply = (number, rank.call(method, *arguments), None)
        except Exception as error:
            reply = (number, None, error)  # type: ignore[assignment]
        with sending:
            connection.send(reply)

    while True:
        job = partial(answer, *connection.recv())
        slow[job.args[1]].submit(job) if job.args[1] in slow else job()


if __name__ == "__main__":
    descriptor, *processors = map(int, sys.argv[1:])
    if processors:  # before it touches any memory, which then comes from their node
        os.sched_setaffinity(0, processors)
    try:
        serve(Connection(descriptor))
    except (EOFError, ConnectionError):
        os._exit(0)  # the driver has gone, and a step may be waiting for a rank that has too
