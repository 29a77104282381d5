"""Pins the public interface and the stored format. As a program, it writes the list again."""

import inspect
import json
import re
import sqlite3
import textwrap
from contextlib import closing
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path

import typer

import warmline
from warmline.cli import main as cli
from warmline.runtime.options import Options
from warmline.server.app import make_app

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests" / "released"
LISTING = ROOT / "docs" / "interface.txt"
TITLE = "Warmline's public interface. `python tests/api/test_public_surface.py` writes this file."


def entry(head, items=()):
    return textwrap.fill(
        " ".join([head, *items]), 100, subsequent_indent="    ", break_on_hyphens=False
    )


def field_names(kind):
    return [f.name if f.default is MISSING else f"{f.name}={f.default!r}" for f in fields(kind)]


def signature(function):
    """Without annotations, which each version of Python prints in its own way."""
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare[1:]))


def members(kind):
    for name, member in inspect.getmembers(kind):
        if name.startswith("_") and not name.endswith(("enter__", "exit__")):
            continue
        if isinstance(member, property):
            yield f"{kind.__name__}.{name}" + (", which can be set" if member.fset else "")
        else:
            prefix = "async " if inspect.iscoroutinefunction(member) else ""
            yield entry(f"{prefix}{kind.__name__}.{name}{signature(member)}")


def exports():
    for kind in (getattr(warmline, name) for name in warmline.__all__):
        if issubclass(kind, Exception):
            yield f"{kind.__name__}({kind.__base__.__name__})"
        elif is_dataclass(kind):
            yield entry(f"{kind.__name__}:", field_names(kind))
        else:
            if kind in (warmline.LLM, warmline.AsyncLLM):  # sessions are made by these
                yield f"{kind.__name__}{signature(kind.__init__)}"
            yield from members(kind)


def spelling(parameter):
    if parameter.param_type_name == "argument":
        return parameter.name.upper() if parameter.required else f"[{parameter.name.upper()}]"
    default = "" if parameter.default in (None, False) else f"={parameter.default}"
    return "|".join(parameter.opts + parameter.secondary_opts) + default


def commands(name, command):
    options = {option.name for option in fields(Options)}
    shared = options if options <= {parameter.name for parameter in command.params} else set()
    own = [spelling(parameter) for parameter in command.params if parameter.name not in shared]
    yield entry(name, own + ["OPTIONS"] * bool(shared))
    for child, below in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {child}", below)


def routes():
    described = make_app(None).openapi()

    def properties(schema):
        if "$ref" in schema:
            schema = described["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        return {*schema.get("properties", ())}.union(*map(properties, schema.get("anyOf", ())))

    for path, methods in sorted(described["paths"].items()):
        for method, route in sorted(methods.items()):
            query = [f"?{p['name']}" for p in route.get("parameters", ()) if p["in"] == "query"]
            bodies = route.get("requestBody", {}).get("content", {}).values()
            body = sorted(name for each in bodies for name in properties(each["schema"]))
            yield entry(f"{method.upper()} {path}", query + body)


def variables():
    source = "".join(file.read_text() for file in Path(warmline.__file__).parent.rglob("*.py"))
    return sorted({*re.findall(r'(?:environ\S*|envvar=)"(WARMLINE_\w+)"', source)})


def listing():
    sections = {
        "Exports": exports(),
        "OPTIONS: keywords of LLM and AsyncLLM, and with hyphens, flags": field_names(Options),
        "Commands": commands("warmline", typer.main.get_command(cli.make_app())),
        "Routes, with the fields that they read": routes(),
        "Environment variables": variables(),
    }
    parts = ("\n".join([f"# {title}", *lines]) for title, lines in sections.items())
    return "\n\n".join([TITLE, *parts]) + "\n"


def test_the_interface_is_as_listed():
    assert listing().splitlines() == LISTING.read_text().splitlines()


def stored_shape(database):
    """All that an earlier release relies on when it reads a store of its own version."""
    (history,) = database.execute("SELECT history FROM transcripts").fetchone()
    history = json.loads(history)
    return (
        database.execute("PRAGMA user_version").fetchall(),
        database.execute("PRAGMA table_info(transcripts)").fetchall(),
        {name: type(value) for name, value in history.items()},
        {len(mark) for mark in history["marks"]},
    )


def test_sessions_are_still_written_in_format_2(llm, tmp_path):
    llm.session("new").send("Hello", warmline.SamplingParams(max_tokens=2))
    with (
        closing(sqlite3.connect(":memory:")) as pinned,
        closing(sqlite3.connect(tmp_path / "state" / "sessions.sqlite")) as written,
    ):
        pinned.executescript((RELEASED / "sessions_v2.sql").read_text())
        assert stored_shape(written) == stored_shape(pinned)


def test_an_export_of_format_1_comes_back_unchanged(llm):
    exported = {
        "format": "warmline-session",
        "version": 1,
        "id": "kept",
        "created": 1767225600.0,
        "adapter": None,
        "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}],
        "history": {
            "tokenizer": "9b74c989",
            "text": "Hi Yes?",
            "token_ids": [7, 8, 1],
            "marks": [[2, 7, 2, 3]],
        },
    }
    assert llm.import_session(exported).export() == exported


if __name__ == "__main__":
    LISTING.write_text(listing())
