"""Answers a row with the model, and names the columns that the answer adds to it."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from warmline.errors import EngineError, InputError
from warmline.runtime.loaded_model import LoadedModel
from warmline.tools.batch.jobs import JobMaker, further_fields
from warmline.tools.batch.journal import Record
from warmline.tools.batch.rows import Row
from warmline.tools.batch.runner import Answer
from warmline.tools.batch.tables import unused_name

_DETAILS = ("adapter", "prompt", "prompt_logprobs", "outputs")


async def answer_row(loaded: LoadedModel, maker: JobMaker, is_chat: bool, row: Row) -> Answer:
    try:
        request, turn = maker.job_for(row).start(loaded, is_chat)
        (output,) = [each async for each in loaded.run_async([request])]
        texts = [reply.text for reply in output.outputs]
        if turn:
            for reply in output.outputs:
                turn.read(reply)
            texts = [reply.message()["content"] or "" for reply in turn.replies]
    except (InputError, EngineError) as error:
        failure = type(error)(f"{row.where}: {error}")
        return Answer({"error": str(failure)}, failure)

    finish_reason, stop_reason = output.outputs[0].finish_reason, output.outputs[0].stop_reason
    record: Record = {
        "answer": texts if len(texts) > 1 else texts[0],
        "finish_reason": finish_reason,
    }
    if not maker.template:
        whole = asdict(output)
        record |= {name: whole[name] for name in _DETAILS if whole[name] is not None}
    unfinished = None
    if maker.params.structured_outputs and (finish_reason == "length" or stop_reason is not None):
        advice = "raise --max-tokens" if stop_reason is None else "leave out --stop"
        unfinished = InputError(f"{row.where}: the JSON was cut off; {advice}")
        record["error"] = str(unfinished)
    return Answer(
        record,
        unfinished,
        prompt_tokens=len(output.prompt_token_ids),
        cached_tokens=output.num_cached_tokens,
        generated_tokens=sum(len(reply.token_ids) for reply in output.outputs),
        is_cut_off=finish_reason == "length",
    )


class AnswerColumns:
    """A name that the input already uses gets a number, as in `answer_2`."""

    def __init__(self, input_names: Collection[str], schema: Mapping[str, Any] | None) -> None:
        taken = list(input_names)

        def claim(name: str) -> str:
            taken.append(unused_name(name, taken))
            return taken[-1]

        self._fields = {name: claim(name) for name in _properties(schema or {})}
        self._own = {name: claim(name) for name in ("answer", "finish_reason", "error")}
        self._details = {name: unused_name(name, further_fields(taken)) for name in _DETAILS}
        self.names = [*self._fields.values(), *self._own.values()]

    def cells(self, record: Record) -> Record:
        """The schema's fields, then the whole answer."""
        value = None
        if self._fields and "error" not in record and isinstance(record["answer"], str):
            with suppress(ValueError):  # a row may have its own structured_outputs
                value = json.loads(record["answer"])
        values = value if isinstance(value, dict) else {}
        return {column: values.get(name) for name, column in self._fields.items()} | {
            column: record.get(name) for name, column in self._own.items()
        }

    def details(self, record: Record) -> Record:
        """What `RequestOutput` holds, or the error."""
        columns = self._details | {"error": self._own["error"]}
        return {column: record[name] for name, column in columns.items() if name in record}


def _properties(schema: Mapping[str, Any]) -> list[str]:
    """At the top level, where pydantic and zod may put a reference to a definition."""
    path = str(schema.get("$ref", "")).split("/")
    if len(path) == 3 and isinstance(definitions := schema.get(path[1]), Mapping):
        schema = found if isinstance(found := definitions.get(path[2]), Mapping) else {}
    properties = schema.get("properties")
    return list(properties) if isinstance(properties, Mapping) else []
