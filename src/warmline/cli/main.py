"""Gathers the commands, and turns expected failures into one line and an exit code."""

import sys
from io import TextIOWrapper

import typer

from warmline.cli import (
    bench,
    chat,
    fit_drafter,
    generate,
    inspect,
    pull,
    quality,
    run_batch,
    serve,
    sessions,
)
from warmline.cli.flags import repeat_map_flags
from warmline.errors import EngineError, InputError

app = typer.Typer(
    help="Run Hugging Face language models, fast, on the CPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # its tables cut long flags short at 80 columns
)
for command in (
    chat.chat,
    generate.generate,
    run_batch.run_batch,
    serve.serve,
    pull.pull,
    inspect.inspect,
    bench.bench,
    quality.quality,
    fit_drafter.fit_drafter,
):
    app.command()(command)
app.add_typer(sessions.app, name="sessions")


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        # Data is UTF-8 whatever the locale. Half an emoji in a user's id must not end a run.
        encoding = None if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    try:
        app(repeat_map_flags(sys.argv[1:]))
    except (InputError, EngineError, OSError) as error:
        print(f"warmline: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
