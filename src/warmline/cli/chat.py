"""`warmline chat`."""

import sys
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from warmline.chat.reply import Delta
from warmline.cli.flags import Adapter, Model, System, with_options, with_sampling
from warmline.cli.piped_input import read_piped_text
from warmline.cli.terminal import commands, messages
from warmline.cli.terminal.conversation import Conversation
from warmline.cli.terminal.echo import without_echo
from warmline.errors import ContextLengthError, EngineError, InputError, StorageError
from warmline.outputs import RequestOutput
from warmline.runtime.loaded_model import LoadedModel
from warmline.runtime.options import Options
from warmline.sampling_params import SamplingParams
from warmline.storage.transcripts import Transcripts
from warmline.system.text_files import read_lines

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# Under its template's own system message, it refuses a plain question about half of the time.
DEFAULT_MODELS_SYSTEM = "You are a helpful assistant."

ReplyStream = Generator[tuple[RequestOutput, list[Delta]], None, None]


@with_options
@with_sampling
def chat(
    model: Model = DEFAULT_MODEL,
    message: Annotated[
        str | None, typer.Argument(help="Answer this, after any piped text, and leave.")
    ] = None,
    system: System = None,
    session: Annotated[
        str | None, typer.Option(help="Keep the conversation under this id, or resume it.")
    ] = None,
    adapter: Adapter = None,
    truncate: Annotated[
        bool, typer.Option("--truncate", help="Drop the oldest turns when the context is full.")
    ] = False,
    markdown: Annotated[bool, typer.Option(help="Render replies, on a terminal.")] = True,
    *,
    options: Options,
    sampling: SamplingParams,
) -> None:
    """Talk with a model. /help lists the commands."""
    # A chat that is not kept leaves nothing on disk.
    unopened_store = options.transcripts_file if session is None else None
    options = replace(options, disk_cache_bytes=0) if unopened_store else options
    transcripts = Transcripts(None) if unopened_store else None
    with closing(LoadedModel(model, options.for_generation(), transcripts)) as loaded:
        if not loaded.template_for(adapter).sources:
            raise InputError(
                f"{model} has no chat template; give --chat-template, or try `generate`"
            )
        id = loaded.sessions.open(session, system, None).id
        conversation = Conversation(loaded, id, sampling, truncate, unopened_store)
        if model == DEFAULT_MODEL and not conversation.transcript.messages:
            conversation.set_system(DEFAULT_MODELS_SYSTEM)
        if adapter:
            conversation.set_adapter(adapter)
        is_rendered = markdown and sys.stdout.isatty()
        if message is None:
            _converse(conversation, is_rendered)
        else:
            text = "\n\n".join(filter(None, (read_piped_text(waits=False), message)))
            if not _show_reply(conversation.ask(text), is_rendered):
                raise KeyboardInterrupt


def _converse(conversation: Conversation, is_rendered: bool) -> None:
    _note("/help lists the commands. Ctrl-C stops a reply, and Ctrl-D leaves.")
    _note(commands.recap(conversation))
    read, draft = _reader(conversation), ""
    # A script must fail, but a person would lose a conversation that is only in memory.
    survived = (InputError, EngineError, StorageError) if sys.stdin.isatty() else (InputError,)
    while (line := read(draft)) is not None:
        draft = ""
        try:
            if found := commands.parse(line.strip(), is_typed=sys.stdin.isatty()):
                command, argument = found
                outcome = command.run(conversation, argument)
                if outcome.leaves:
                    return
                if outcome.note:
                    print(outcome.note, file=sys.stderr)
                if outcome.asks_again:
                    last = conversation.questions[-1]
                    _show_reply(conversation.ask(last, replaces_last=True), is_rendered)
                draft = outcome.draft
            elif line.strip():
                reply = conversation.ask(messages.unquoted(line.rstrip()))
                draft = "" if _show_reply(reply, is_rendered) else line
        except survived as error:
            hint = "; try /clear, or --truncate" if isinstance(error, ContextLengthError) else ""
            print(f"warmline: {error}{hint}", file=sys.stderr)


def _reader(conversation: Conversation) -> Callable[[str], str | None]:
    if sys.stdin.isatty():
        from warmline.cli.terminal.line_editor import LineEditor  # slow to import

        return LineEditor(conversation.questions).read
    script = messages.from_lines(read_lines(Path("-")))
    return lambda _: next(script, None)


def _show_reply(reply: ReplyStream, is_rendered: bool) -> bool:
    """Returns whether it was finished, and so kept."""
    tokens, footer = 0, None
    with suppress(KeyboardInterrupt), closing(reply), ExitStack() as stack:
        view = None
        if is_rendered:
            from warmline.cli.terminal.markdown_view import MarkdownView  # slow to import

            if sys.stdin.isatty():
                stack.enter_context(without_echo())
            view = stack.enter_context(MarkdownView())
        else:
            stack.callback(print, flush=True)
        for output, deltas in reply:
            tokens += len(output.outputs[0].token_ids)
            if view:
                view.add(deltas)
            else:
                print(output.outputs[0].text, end="", flush=True)
            if output.finished:
                footer = _footer(output, tokens)
    _note(footer or "stopped; this turn was not kept")
    return footer is not None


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
    if text and sys.stdin.isatty():
        typer.secho(text, dim=True, err=True)
