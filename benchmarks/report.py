"""Prints results as Markdown tables."""

from collections.abc import Iterable
from statistics import median


def print_row(*cells: str, is_header: bool = False) -> None:
    row = f"| {' | '.join(cells)} |"
    print(f"\n{row}\n{'|---' * len(cells)}|" if is_header else row, flush=True)


def spread(values: Iterable[float], digits: int = 2) -> str:
    """The median, and the range."""
    found = sorted(values)
    return f"{median(found):.{digits}f} ({found[0]:.{digits}f} to {found[-1]:.{digits}f})"
