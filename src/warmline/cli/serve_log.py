"""The server's log, on standard error, as lines of text or of JSON."""

import json
import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from queue import Full, Queue

MAX_QUEUED_LINES = 10_000
FLUSH_SECONDS = 1


class _Formatter(logging.Formatter):
    def __init__(self, is_json: bool) -> None:
        super().__init__()
        self._is_json = is_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created).astimezone().isoformat("T", "milliseconds")
        message, fields = super().format(record), getattr(record, "fields", {})
        if self._is_json:
            return json.dumps(
                {"time": time, "level": record.levelname, "message": message} | fields
            )
        pairs = (f"{name}={_quoted(str(value))}" for name, value in fields.items())
        return " ".join((time, record.levelname, message, *pairs))


def _quoted(value: str) -> str:
    """So that a client's text can't pass for another field or line."""
    return value if re.fullmatch(r"[\w./:@+-]+", value, re.ASCII) else json.dumps(value)


class _BackgroundHandler(logging.Handler):
    """A reader that has stopped must not stop the server, so lines are then dropped."""

    def __init__(self) -> None:
        super().__init__()
        self._lines = Queue[str | threading.Event](MAX_QUEUED_LINES)
        threading.Thread(target=self._write, name="warmline-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(Full):
            self._lines.put_nowait(self.format(record))

    def flush(self) -> None:
        with suppress(Full):
            self._lines.put_nowait(written := threading.Event())
            written.wait(FLUSH_SECONDS)

    def _write(self) -> None:
        while True:
            if isinstance(line := self._lines.get(), threading.Event):
                line.set()
                continue
            with suppress(OSError):  # not by sys.stderr, whose lock it would hold at exit
                os.write(2, f"{line}\n".encode(errors="backslashreplace"))


@contextmanager
def logging_to_stderr(level: str, is_json: bool) -> Iterator[logging.Handler]:
    logger, handler = logging.getLogger("warmline"), _BackgroundHandler()
    handler.setFormatter(_Formatter(is_json))
    level_before = logger.level
    logger.setLevel(level)
    logger.addHandler(handler)
    try:
        yield handler
    finally:
        handler.flush()
        logger.removeHandler(handler)
        logger.setLevel(level_before)
