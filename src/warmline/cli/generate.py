"""`warmline generate`."""

import json
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

from warmline.cli.flags import (
    Adapter,
    AsJson,
    Encoding,
    Model,
    Resume,
    System,
    with_options,
    with_sampling,
)
from warmline.cli.piped_input import read_piped_text
from warmline.errors import InputError
from warmline.runtime.loaded_model import LoadedModel
from warmline.runtime.options import Options
from warmline.sampling_params import SamplingParams, StructuredOutputsParams
from warmline.system.text_files import read_text
from warmline.tools.batch.generation import Batch
from warmline.tools.batch.jobs import Job, JobMaker
from warmline.tools.batch.rows import Row, RowFile
from warmline.tools.batch.template import Template


@with_options
@with_sampling
def generate(
    model: Model,
    prompts: Annotated[list[str] | None, typer.Argument(help="Text to continue.")] = None,
    prompt: Annotated[list[str] | None, typer.Option("--prompt", "-p", help="The same.")] = None,
    file: Annotated[
        Path | None,
        typer.Option("--file", "-f", help="A table, JSON or a prompt a line; - is standard input."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .csv, .tsv or .jsonl file to write.")
    ] = None,
    column: Annotated[str | None, typer.Option(help="The column that holds the prompts.")] = None,
    template: Annotated[
        str | None, typer.Option(help="A prompt with columns in braces: 'Classify: {Body}'.")
    ] = None,
    system: System = None,
    schema: Annotated[
        Path | None, typer.Option(help="A JSON Schema for the answers. Its fields become columns.")
    ] = None,
    chat: Annotated[
        bool | None,
        typer.Option(help="Send text as a user's message; implied by the three flags above."),
    ] = None,
    stdin: Annotated[
        bool | None, typer.Option(help="Wait for piped text to join the prompt, or leave it.")
    ] = None,
    encoding: Encoding = "UTF-8",
    resume: Resume = False,
    adapter: Adapter = None,
    as_json: AsJson = False,
    *,
    options: Options,
    sampling: SamplingParams,
) -> None:
    """Continue prompts, or answer each row of a file, in the same order."""
    if column is not None and template is not None:
        raise InputError("give --column or --template, not both; a template names its own columns")
    if (column or template) and not file:
        raise InputError("--column and --template need a --file; - is standard input")
    if system is not None and chat is False:
        raise InputError("--system needs a chat, so leave out --no-chat")
    if chat is None and (system is not None or not (template or schema)):
        chat = system is not None

    options, texts = options.for_generation(), [*(prompts or ()), *(prompt or ())]
    if stdin is not False and not file and (piped := read_piped_text(waits=stdin or not texts)):
        # First, so that several questions about it share its prefill.
        texts = [f"{piped}\n\n{text}" for text in texts] or [piped]
    if not (texts or file):
        raise InputError("give a prompt, or a file of prompts with --file")

    answer_schema = _read_schema(schema) if schema else None
    if answer_schema is not None:
        sampling = replace(sampling, structured_outputs=StructuredOutputsParams(json=answer_schema))
    if len(texts) == 1 and not (as_json or file or output or resume):
        return _stream(model, options, Job(sampling, texts[0], None, adapter, system), chat)

    pattern = None if template is None else Template.parse(template)
    pattern = pattern if column is None else Template.of_column(column)
    rows = RowFile(file, pattern.columns if pattern else (), encoding) if file else None
    if rows and rows.columns:
        if texts:
            raise InputError("to ask something about each row, put it in --template")
        pattern = pattern or Template.of_column(rows.columns[0])
    typed = (Row(f"prompt {number}", {"prompt": text}) for number, text in enumerate(texts, 1))
    maker = JobMaker(sampling, pattern, adapter, system)
    batch = Batch(model, options, maker, chat, answer_schema, rows, output, as_json)
    return batch.run(chain(typed, rows or ()), resume)


def _stream(model: str, options: Options, job: Job, chat: bool | None) -> None:
    with closing(LoadedModel(model, options)) as loaded:
        is_chat = bool(loaded.template.sources) if chat is None else chat
        request, _ = job.start(loaded, is_chat, is_streamed=True)
        with closing(loaded.run([request])) as outputs:
            for output in outputs:
                print(output.outputs[0].text, end="\n" if output.finished else "", flush=True)


def _read_schema(file: Path) -> dict[str, Any]:
    text = read_text(file)
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not JSON: {error}") from error
    if not isinstance(schema, dict):
        raise InputError(f"{file} must hold a JSON Schema, which is an object")
    return schema
