"""`warmline chat`."""

import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Annotated

import typer

from warmline.api.session import Session
from warmline.cli.flags import Adapter, Model, with_options, with_sampling
from warmline.errors import InputError
from warmline.outputs import RequestOutput
from warmline.runtime.loaded_model import LoadedModel
from warmline.runtime.options import Options
from warmline.sampling_params import SamplingParams
from warmline.storage.transcripts import Transcripts

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@with_options
@with_sampling
def chat(
    model: Model = DEFAULT_MODEL,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    session: Annotated[
        str | None, typer.Option(help="Keep the conversation under this id, or resume it.")
    ] = None,
    adapter: Adapter = None,
    truncate: Annotated[
        bool, typer.Option("--truncate", help="Drop the oldest turns when the context is full.")
    ] = False,
    *,
    options: Options,
    sampling: SamplingParams,
) -> None:
    """Talk with a model. Ctrl-C stops a reply, /undo takes a turn back, and Ctrl-D leaves."""
    # A chat that is not kept leaves nothing on disk.
    options = options if session is not None else replace(options, disk_cache_bytes=0)
    transcripts = Transcripts(None) if session is None else None
    with closing(LoadedModel(model, options, transcripts)) as loaded:
        if not loaded.template_for(adapter).sources:
            raise InputError(
                f"{model} has no chat template; give --chat-template, or try `generate`"
            )
        conversation = Session(loaded, loaded.sessions.open(session, system, None).id)
        if adapter:
            conversation.adapter = adapter
        _note("Ctrl-C stops a reply, /undo takes a turn back, and Ctrl-D or /exit leaves.")
        for message in conversation.messages[-4:]:
            _note(f"{message['role']}: {message['content']}")
        for line in _lines():
            try:
                if line == "/undo":
                    conversation.rewind()
                    continue
                with closing(conversation.stream(line, sampling, truncate=truncate)) as outputs:
                    _show_reply(outputs)
            except InputError as error:
                print(f"warmline: {error}", file=sys.stderr)


def _lines() -> Iterator[str]:
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  # gives input() editing and history
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").removeprefix("\ufeff").strip()
        except EOFError:
            return
        except UnicodeError as error:
            raise InputError(f"standard input is not {sys.stdin.encoding} text: {error}") from error
        if line in ("/exit", "/quit"):
            return
        if line:
            yield line


def _show_reply(outputs: Iterator[RequestOutput]) -> None:
    tokens, footer = 0, "stopped; this turn was not kept"
    with suppress(KeyboardInterrupt):
        for output in outputs:
            (reply,) = output.outputs
            tokens += len(reply.token_ids)
            print(reply.text, end="", flush=True)
            if output.finished:
                footer = _footer(output, tokens)
    print(flush=True)
    _note(footer)


def _footer(output: RequestOutput, tokens: int) -> str:
    parts = [f"{tokens} tokens"]
    first, last = output.metrics.first_token_time, output.metrics.finished_time
    if tokens > 1 and first and last:
        parts.append(f"{(tokens - 1) / (last - first):.0f} per second")
    parts.append(f"{output.num_cached_tokens} of {len(output.prompt_token_ids)} cached")
    if output.num_dropped_messages:
        parts.append(f"the oldest {output.num_dropped_messages} messages no longer fit")
    if output.outputs[0].finish_reason == "length":
        parts.append("cut off at the length limit")
    return ", ".join(parts)


def _note(text: str) -> None:
    if sys.stdin.isatty():
        typer.secho(text, dim=True, err=True)
