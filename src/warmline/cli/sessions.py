"""`warmline sessions`, which needs no model."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from warmline.cli.flags import AsJson, StateDir
from warmline.errors import InputError
from warmline.inputs.chat_template import content_summary
from warmline.runtime.config import disk_cache_config
from warmline.runtime.options import Options
from warmline.storage.database import DEFAULT_USER
from warmline.storage.disk_cache import DiskCache
from warmline.storage.sessions import Sessions
from warmline.storage.transcripts import Transcripts
from warmline.system.text_files import read_text

app = typer.Typer(help="List, show, fork, rewind, delete, export and import stored sessions.")


@contextmanager
def _sessions(context: typer.Context, state_dir: str | None) -> Iterator[Sessions]:
    """The flag may come before the subcommand or after it."""
    options = Options(state_dir=state_dir or context.obj)
    with (
        closing(Transcripts(options.transcripts_file)) as stored,
        closing(DiskCache(disk_cache_config(options))) as disk,
    ):
        yield Sessions(stored, disk).of(context.meta["user"])


@app.callback(invoke_without_command=True)
def sessions(
    context: typer.Context,
    state_dir: StateDir = None,
    user: Annotated[str, typer.Option(help="Whose, of a server's users.")] = DEFAULT_USER,
) -> None:
    context.obj, context.meta["user"] = state_dir, user
    if not context.invoked_subcommand:
        list_sessions(context)


@app.command("list")
def list_sessions(
    context: typer.Context, as_json: AsJson = False, state_dir: StateDir = None
) -> None:
    """List sessions, the most recently used first."""
    with _sessions(context, state_dir) as sessions:
        summaries = sessions.transcripts.summaries()
    if as_json:
        print(json.dumps([summary._asdict() for summary in summaries]))
        return
    width = max((len(summary.id) for summary in summaries), default=0)
    for s in summaries:
        used = datetime.fromtimestamp(s.updated)
        print(f"{s.id:<{width}}  {used:%Y-%m-%d %H:%M}  {s.message_count:>4} messages  {s.title}")


@app.command()
def show(context: typer.Context, id: str, state_dir: StateDir = None) -> None:
    """Print a session's messages."""
    with _sessions(context, state_dir) as sessions:
        for message in sessions.transcripts.get(id).messages:
            calls = json.dumps(message["tool_calls"]) if message.get("tool_calls") else ""
            print(f"{message['role']}: {content_summary(message.get('content'))}{calls}\n")


@app.command()
def fork(
    context: typer.Context,
    id: str,
    new_id: Annotated[str | None, typer.Argument()] = None,
    state_dir: StateDir = None,
) -> None:
    """Copy a session, and print the copy's id."""
    with _sessions(context, state_dir) as sessions:
        print(sessions.fork(id, new_id).id)


@app.command()
def rewind(context: typer.Context, id: str, turns: int = 1, state_dir: StateDir = None) -> None:
    """Remove a session's last turns."""
    with _sessions(context, state_dir) as sessions:
        sessions.rewind(id, turns)


@app.command()
def delete(context: typer.Context, id: str, state_dir: StateDir = None) -> None:
    """Delete a session, and the cache blocks that no other has used."""
    with _sessions(context, state_dir) as sessions:
        sessions.delete(id)


@app.command()
def export(context: typer.Context, id: str, state_dir: StateDir = None) -> None:
    """Print a session as JSON."""
    with _sessions(context, state_dir) as sessions:
        print(json.dumps(sessions.export(id)))


@app.command("import")
def import_session(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="An export; - for standard input.")],
    id: Annotated[str | None, typer.Option(help="In place of the export's own.")] = None,
    state_dir: StateDir = None,
) -> None:
    """Store an exported session, and print its id."""
    text = read_text(file)
    try:
        exported = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not JSON: {error}") from error
    with _sessions(context, state_dir) as sessions:
        print(sessions.restore(exported, id).id)
