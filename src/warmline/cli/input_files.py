"""Reads the text and prompt files that users name."""

import json
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from warmline.errors import InputError
from warmline.sampling_params import SamplingParams

_SOURCES = ("prompt", "prompt_token_ids", "messages")
_COLUMN_TITLES = ("prompt", "prompts", "question", "questions", "instruction", "input", "text")
_JSON_RECORD = re.compile(rf'\s*\{{.*"({"|".join(_SOURCES + _COLUMN_TITLES)})"\s*:')
_SETTINGS = tuple(field.name for field in fields(SamplingParams))


@dataclass(frozen=True)
class Job:
    where: str  # for error messages
    params: SamplingParams
    prompt: Any = None
    messages: Any = None
    id: Any = None
    adapter: Any = None


def read_text(file: Path) -> str:
    """Without the blank lines at its ends, which editors add and drop."""
    return re.sub(r"\A\s*\n", "", _read(file)).rstrip()


def _read(file: Path) -> str:
    """`-` is standard input."""
    source = os.dup(sys.stdin.fileno()) if str(file) == "-" else file  # since it will be closed
    try:
        with open(source, encoding="utf-8-sig") as opened:  # noqa: PTH123
            text = opened.read()
    except (OSError, UnicodeError) as error:
        raise InputError(f"{file} can't be read as UTF-8 text: {error}") from error
    if "\0" in text:
        raise InputError(f"{file} has NUL characters; save it as UTF-8 text")
    return text


def read_jobs(file: Path, params: SamplingParams) -> list[Job]:
    """One job for each line that is not blank. Lines are JSON if the file's name says so."""
    is_json = file.suffix.lower() in (".jsonl", ".ndjson", ".json")
    if file.suffix.lower() in (".csv", ".tsv"):
        raise InputError(f"{file} is a table; save its prompts as .txt, one a line, or as .jsonl")
    lines = list(_lines(file))
    if not lines:
        raise InputError(f"{file} has no prompts")
    where, first = lines[0]
    if len(lines) > 1 and not (is_json and '"' in first) and _is_title_row(first):
        raise InputError(f"{where}: {first!r} looks like a title; remove it, or quote it in .jsonl")
    if is_json and first.lstrip().startswith("["):
        raise InputError(f"{where} starts a JSON array; give one prompt a line, with no brackets")
    if not is_json:
        record = next((where for where, line in lines if _JSON_RECORD.match(line)), None)
        if not record:
            return [Job(where, params, prompt=line) for where, line in lines]
        if file.suffix:
            raise InputError(
                f"{record} looks like JSON Lines; name the file .jsonl, and quote any text"
            )
    jobs = []
    for where, line in lines:
        try:
            jobs.append(_read_job(where, json.loads(line), params))
        except InputError as error:
            raise InputError(f"{where}: {error}") from error
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where} is not one JSON value: {error}") from error
    return jobs


def _lines(file: Path) -> Iterator[tuple[str, str]]:
    # Not splitlines, which also cuts at separators that a prompt may contain.
    for number, line in enumerate(_read(file).split("\n"), 1):
        line = line.removeprefix("\ufeff")  # files that were joined keep their byte-order marks
        if line.strip():
            yield f"{file}, line {number}", line


def _is_title_row(line: str) -> bool:
    cells = [cell.strip(' ":').lower() for cell in re.split("[,;\t]", line)]
    return any(cell in _COLUMN_TITLES for cell in cells) and not any(" " in cell for cell in cells)


def _read_job(where: str, record: Any, params: SamplingParams) -> Job:
    if isinstance(record, str):
        return Job(where, params, prompt=record)
    if not isinstance(record, dict) or sum(record.get(name) is not None for name in _SOURCES) != 1:
        raise InputError(f"expected a string, or an object with one of {', '.join(_SOURCES)}")
    if unknown := [name for name in record if name not in ("id", "adapter", *_SOURCES, *_SETTINGS)]:
        raise InputError(f"{unknown[0]!r} is not `id`, `adapter` or a field of SamplingParams")
    settings = {name: record[name] for name in _SETTINGS if record.get(name) is not None}
    if isinstance(biases := settings.get("logit_bias"), dict):  # JSON's keys are strings
        settings["logit_bias"] = {int(k) if k.isdecimal() else k: v for k, v in biases.items()}
    prompt = record.get("prompt_token_ids") if record.get("prompt") is None else record["prompt"]
    others = {name: record.get(name) for name in ("messages", "id", "adapter")}
    return Job(where, replace(params, **settings), prompt, **others)
