"""Progress bars, which are shown only on a terminal."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

LOG_INTERVAL_SECONDS = 30


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    if not (items and sys.stderr.isatty()):
        return items
    from rich import console, progress  # slow to import

    return progress.track(
        items, description, total, console=console.Console(stderr=True), transient=True
    )


@contextmanager
def progress_bar(description: str, total: int, is_logged: bool) -> Iterator[Callable[[], None]]:
    """Yields what to call after each item. With `is_logged`, a log gets a line now and then."""
    if sys.stderr.isatty():
        from rich import console, progress  # slow to import

        with progress.Progress(
            *progress.Progress.get_default_columns(),
            "left,",
            progress.MofNCompleteColumn(),
            console=console.Console(stderr=True),
            transient=True,
            speed_estimate_period=600,  # a batch's rows finish in bursts
            redirect_stdout=sys.stdout.isatty(),
        ) as bar:
            task = bar.add_task(description, total=total)
            yield lambda: bar.advance(task)
        return

    started = logged = time.monotonic()
    done = 0

    def advance() -> None:
        nonlocal done, logged
        done, now = done + 1, time.monotonic()
        if is_logged and now - logged > LOG_INTERVAL_SECONDS:
            logged, left = now, duration((now - started) / done * (total - done))
            print(f"{description}: {done:,} of {total:,}, about {left} left", file=sys.stderr)

    yield advance


@contextmanager
def download_bars() -> Iterator[Callable[[str, int, int], None]]:
    """Yields what to call with a file's name, its bytes so far, and its size."""
    from rich import console, progress  # slow to import

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        redirect_stdout=False,
    ) as bars:
        tasks: dict[str, progress.TaskID] = {}

        def report(name: str, completed: int, total: int) -> None:
            if name not in tasks:
                tasks[name] = bars.add_task(name, total=total, completed=completed)
            bars.update(tasks[name], completed=completed)

        yield report


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
