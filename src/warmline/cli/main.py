"""Gathers the commands, and turns expected failures into one line and an exit code."""

import sys
from importlib import import_module
from io import TextIOWrapper

import typer

from warmline.cli.flags import repeat_map_flags
from warmline.errors import EngineError, InputError

# Each command's module. Its function has the command's name; a group of commands is called `app`.
COMMANDS = {
    "chat": "chat",
    "generate": "generate",
    "run-batch": "run_batch",
    "embed": "embed",
    "serve": "serve",
    "pull": "pull",
    "inspect": "inspect",
    "bench": "bench",
    "quality": "quality",
    "fit-drafter": "fit_drafter",
    "sessions": "sessions",
}


def make_app(typed: str | None = None) -> typer.Typer:
    """If a command was typed, only that one is imported, so that it starts sooner."""
    app = typer.Typer(
        help="Run Hugging Face language models, fast, on the CPU.",
        callback=lambda: None,  # or Typer would make a lone command the whole program
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # its tables cut long flags short at 80 columns
    )
    for name in [typed] if typed in COMMANDS else COMMANDS:
        module = import_module(f"warmline.cli.{COMMANDS[name]}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            app.command(name)(getattr(module, name.replace("-", "_")))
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
