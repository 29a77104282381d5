"""Progress bars, shown only on a terminal."""

import sys
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    if not (items and sys.stderr.isatty()):
        return items
    from rich import console, progress  # slow to import

    return progress.track(
        items, description, total, console=console.Console(stderr=True), transient=True
    )
