"""Runs the command line in this process, which saves starting one."""

import io
import json
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

import pytest

from warmline.cli.main import main

COMMAND = (sys.executable, "-m", "warmline")  # for tests of the process itself
GREEDY = ("--temperature", "0", "--max-tokens", "8", "--ignore-eos")


def warmline(*arguments, stdin="", code=0):
    """What it prints: its errors if it is to fail, and otherwise its output."""
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8") as typed,
        mock.patch.multiple(sys, argv=["warmline", *map(str, arguments)], stdin=typed),
        redirect_stdout(io.StringIO()) as output,
        redirect_stderr(io.StringIO()) as errors,
        pytest.raises(SystemExit) as ended,
    ):
        typed.write(stdin)
        typed.seek(0)
        main()
    assert ended.value.code == code, errors.getvalue()
    assert "Traceback" not in errors.getvalue()
    return (errors if code else output).getvalue()


def texts(printed):
    return [json.loads(line)["outputs"][0]["text"] for line in printed.rstrip("\n").split("\n")]
