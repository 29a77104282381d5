"""Reads the text files that users name. `-` is standard input."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from warmline.errors import InputError

BYTE_ORDER_MARK = "\ufeff"


def read_text(file: Path) -> str:
    """Without the blank lines at its ends, which editors add and drop."""
    text = "".join(read_lines(file)).removeprefix(BYTE_ORDER_MARK)
    return re.sub(r"\A\s*\n", "", text).rstrip()


def read_lines(file: Path, encoding: str = "UTF-8", advice: str = "") -> Iterator[str]:
    """Each with its line end. `advice` is added to the error for a file in another encoding."""
    source = os.dup(sys.stdin.fileno()) if str(file) == "-" else file  # since it will be closed
    advice = f"save it as UTF-8{advice}"
    try:
        with open(source, encoding=encoding) as opened:  # noqa: PTH123
            for line in opened:
                if "\0" in line:
                    raise InputError(f"{file} has NUL characters; {advice}")
                yield line
    except UnicodeError as error:
        raise InputError(f"{file} is not {encoding} text ({error}); {advice}") from error
    except (OSError, LookupError) as error:
        raise InputError(f"{file} can't be read: {error}") from error
