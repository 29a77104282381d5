"""Gathers the commands, and turns expected failures into one line and an exit code."""

import sys
from importlib import import_module
from io import TextIOWrapper
from typing import Annotated

import typer

from warmline.cli.flags import repeat_map_flags
from warmline.errors import EngineError, InputError
from warmline.system.version import VERSION

# Each command's module. Its function has the command's name, or the one after a colon.
# A group of commands is called `app`.
COMMANDS = {
    "chat": "chat",
    "generate": "generate",
    "run-batch": "run_batch",
    "embed": "embed",
    "serve": "serve",
    "pull": "pull",
    "list": "stored:list_models",
    "rm": "stored",
    "prune": "stored",
    "ps": "ps",
    "inspect": "inspect",
    "bench": "bench",
    "quality": "quality",
    "fit-drafter": "fit_drafter",
    "sessions": "sessions",
}


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"warmline {VERSION}")
        raise typer.Exit


def _common_flags(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


def make_app(typed: str | None = None) -> typer.Typer:
    """If a command was typed, only that one is imported, so that it starts sooner."""
    app = typer.Typer(
        help="Run a GGUF or a Hugging Face model, fast, on the CPU.",
        callback=_common_flags,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # its tables cut long flags short at 80 columns
    )
    for name in [typed] if typed in COMMANDS else COMMANDS:
        file, _, function = COMMANDS[name].partition(":")
        module = import_module(f"warmline.cli.{file}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            app.command(name)(getattr(module, function or name.replace("-", "_")))
    return app


def main(app: typer.Typer | None = None) -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        # Data is UTF-8 whatever the locale. Half an emoji in a user's id must not end a run.
        encoding = None if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    try:
        (app or make_app())(repeat_map_flags(sys.argv[1:]))
    except (InputError, EngineError, OSError) as error:
        print(f"warmline: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
