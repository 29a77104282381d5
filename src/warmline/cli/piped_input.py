"""Text that is piped or redirected into a command."""

import os
import select
import stat
import sys
from pathlib import Path

from warmline.system.text_files import read_text

# A program that starts this one may leave it a pipe that is never written to, nor closed.
SILENCE_SECONDS = 3


def read_piped_text(waits: bool) -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    descriptor = sys.stdin.fileno()
    is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
    if not waits and is_file and os.lseek(descriptor, 0, os.SEEK_CUR):
        return ""  # a shell's `while read` loop is part of the way through it
    if not waits and not select.select([descriptor], [], [], SILENCE_SECONDS)[0]:
        print(
            f"Nothing came on standard input in {SILENCE_SECONDS} seconds, so it is left out. "
            "--stdin waits for it, and --no-stdin skips this pause.",
            file=sys.stderr,
        )
        return ""
    return read_text(Path("-"))
