"""`warmline chat`."""

import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Annotated

import typer

from warmline.cli.flags import Model, with_options, with_sampling
from warmline.errors import InputError
from warmline.options import Options
from warmline.outputs import RequestOutput
from warmline.sampling_params import SamplingParams
from warmline.service import Service

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@with_options
@with_sampling
def chat(
    model: Model = DEFAULT_MODEL,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    *,
    options: Options,
    sampling: SamplingParams,
) -> None:
    """Talk with a model. Ctrl-C stops a reply, /clear starts again, and Ctrl-D or /exit leaves."""
    opening = [{"role": "system", "content": system}] if system else []
    with closing(Service(model, options)) as service:
        if not service.blueprint.template.sources:
            raise InputError(f"{model} has no chat template; try `warmline generate`")
        _note("Ctrl-C stops a reply, /clear starts again, and Ctrl-D or /exit leaves.")
        messages = opening
        for line in _lines():
            if line == "/clear":
                messages = opening
                continue
            asked = [*messages, {"role": "user", "content": line}]
            try:
                request = service.request(service.chat_prompt(asked), sampling, is_streamed=True)
            except InputError as error:
                print(f"warmline: {error}", file=sys.stderr)
                continue
            with closing(service.run([request])) as outputs:
                messages = [*asked, {"role": "assistant", "content": _show_reply(outputs)}]


def _lines() -> Iterator[str]:
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  # gives input() editing and history
    with suppress(EOFError):
        while (line := input("> " if sys.stdin.isatty() else "").strip()) not in ("/exit", "/quit"):
            if line:
                yield line


def _show_reply(outputs: Iterator[RequestOutput]) -> str:
    pieces, tokens, footer = [], 0, "stopped"
    with suppress(KeyboardInterrupt):
        for output in outputs:
            (reply,) = output.outputs
            pieces.append(reply.text)
            tokens += len(reply.token_ids)
            print(reply.text, end="", flush=True)
            if output.finished:
                footer = _footer(output, tokens)
    print(flush=True)
    _note(footer)
    return "".join(pieces)


def _footer(output: RequestOutput, tokens: int) -> str:
    parts = [f"{tokens} tokens"]
    first, last = output.metrics.first_token_time, output.metrics.finished_time
    if tokens > 1 and first and last:
        parts.append(f"{(tokens - 1) / (last - first):.0f} a second")
    parts.append(f"{output.num_cached_tokens} of {len(output.prompt_token_ids)} cached")
    if output.outputs[0].finish_reason == "length":
        parts.append("cut off at the length limit")
    return ", ".join(parts)


def _note(text: str) -> None:
    if sys.stdin.isatty():
        typer.secho(text, dim=True, err=True)
