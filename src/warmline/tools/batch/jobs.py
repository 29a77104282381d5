"""What to ask for each row, and the request that asks it."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from warmline.chat.conversation import Chat
from warmline.chat.turn import Turn
from warmline.engine.request import Request, RequestOptions
from warmline.errors import InputError
from warmline.runtime.loaded_model import LoadedModel
from warmline.sampling_params import SamplingParams
from warmline.tools.batch.rows import SOURCES, Row, RowFile
from warmline.tools.batch.template import Template

SETTINGS = tuple(field.name for field in fields(SamplingParams))
_OTHER_SPELLINGS = {
    "temp": "temperature",
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "response_format": "structured_outputs",
}


@dataclass(frozen=True)
class Job:
    params: SamplingParams
    prompt: Any = None
    messages: Any = None
    adapter: Any = None
    system: str | None = None

    def start(
        self, loaded: LoadedModel, is_chat: bool, is_streamed: bool = False
    ) -> tuple[Request, Turn | None]:
        """The request, and for a chat the turn that reads its replies."""
        messages = self.messages
        if is_chat and isinstance(self.prompt, str):
            messages = [{"role": "user", "content": self.prompt}]
        if self.system is not None:
            if not isinstance(messages, list):
                raise InputError("a system message needs a chat, so the prompt must be text")
            messages = [{"role": "system", "content": self.system}, *messages]
        if messages is None:
            options = RequestOptions(
                is_streamed=is_streamed, adapter=loaded.adapters.get(self.adapter)
            )
            return loaded.request(self.prompt, self.params, options), None
        chat = Chat(messages=messages, adapter=self.adapter)
        turn = Turn(loaded, chat, self.params, is_streamed=is_streamed)
        return turn.request, turn


@dataclass(frozen=True)
class JobMaker:
    """With a template, a row's fields are only data. Without, they hold its prompt and settings."""

    params: SamplingParams
    template: Template | None = None
    adapter: str | None = None
    system: str | None = None

    def job_for(self, row: Row) -> Job:
        if row.problem:
            raise InputError(row.problem)
        if self.template:
            prompt = self.template.render(row.fields)
            return Job(self.params, prompt, adapter=self.adapter, system=self.system)
        given = {name: value for name, value in row.fields.items() if value is not None}
        if sum(name in given for name in SOURCES) != 1:
            raise InputError(
                f"expected a string, or an object with one of {', '.join(SOURCES)}; "
                "--column names another field"
            )
        for name in further_fields(given):
            if meant := _nearly_spelled(name):
                raise InputError(
                    f"{name!r} is no setting; did you mean {meant!r}? If not, rename it"
                )
        settings = {name: _whole(given[name]) for name in SETTINGS if name in given}
        if isinstance(biases := settings.get("logit_bias"), dict):  # JSON's keys are strings
            settings["logit_bias"] = {int(k) if k.isdecimal() else k: v for k, v in biases.items()}
        return Job(
            replace(self.params, **settings),
            given.get("prompt", given.get("prompt_token_ids")),
            given.get("messages"),
            given.get("adapter", self.adapter),
            self.system,
        )


def read_jobs(file: Path, params: SamplingParams) -> list[Job]:
    """For callers that need every row. The first bad one is raised."""
    rows, jobs = RowFile(file), []
    maker = JobMaker(params, Template.of_column(rows.columns[0]) if rows.columns else None)
    for row in rows:
        try:
            jobs.append(maker.job_for(row))
        except InputError as error:
            raise InputError(f"{row.where}: {error}") from error
    return jobs


def further_fields(names: Iterable[str]) -> list[str]:
    """Those that mean nothing to the model, and so come out beside the answer."""
    return [name for name in names if name not in ("adapter", *SOURCES, *SETTINGS)]


@lru_cache(1024)
def _nearly_spelled(name: str) -> str | None:
    close = difflib.get_close_matches(name.strip().lower(), ("adapter", *SETTINGS), 1, cutoff=0.8)
    return _OTHER_SPELLINGS.get(name) or next(iter(close), None)


def _whole(value: Any) -> Any:
    """pandas makes floats of a column of integers that has a gap."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
