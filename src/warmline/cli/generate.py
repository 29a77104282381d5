"""`warmline generate`."""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from warmline.chat.conversation import Chat
from warmline.chat.turn import Turn
from warmline.cli.flags import Adapter, AsJson, Model, with_options, with_sampling
from warmline.cli.input_files import Job, read_jobs
from warmline.engine.request import Request, RequestOptions
from warmline.errors import EngineError, InputError
from warmline.outputs import RequestOutput
from warmline.runtime.loaded_model import LoadedModel
from warmline.runtime.options import Options
from warmline.sampling_params import SamplingParams
from warmline.system.progress import track


@with_options
@with_sampling
def generate(
    model: Model,
    prompts: Annotated[list[str] | None, typer.Argument(help="Text to continue.")] = None,
    prompt: Annotated[list[str] | None, typer.Option("--prompt", "-p", help="The same.")] = None,
    file: Annotated[
        Path | None,
        typer.Option("--file", "-f", help="A prompt a line: text or .jsonl; - for standard input."),
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send text as a user's message.")] = False,
    adapter: Adapter = None,
    as_json: AsJson = False,
    *,
    options: Options,
    sampling: SamplingParams,
) -> None:
    """Continue prompts. A file, or several prompts, give JSON Lines in the same order."""
    texts = [*(prompts or ()), *(prompt or ())]
    jobs = [Job(f"prompt {number}", sampling, text) for number, text in enumerate(texts, 1)]
    jobs += read_jobs(file, sampling) if file else []
    if not jobs:
        raise InputError("give a prompt, or a file of prompts with --file")
    jobs = [replace(job, adapter=adapter) if job.adapter is None else job for job in jobs]
    is_streamed = not (as_json or file or len(jobs) > 1)

    with closing(LoadedModel(model, options)) as loaded:
        requests = [request_for(loaded, job, chat, is_streamed) for job in jobs]
        with closing(loaded.run(requests)) as outputs:
            if is_streamed:
                for output in outputs:
                    print(output.outputs[0].text, end="\n" if output.finished else "", flush=True)
                return
            finished = track(outputs, "Generating", len(jobs))
            for job, result in _as_soon_as_in_order(
                dict(zip(requests, jobs, strict=True)), finished
            ):
                print(json.dumps(_record(job, result), ensure_ascii=False), flush=True)


def request_for(loaded: LoadedModel, job: Job, chat: bool, is_streamed: bool) -> Request:
    messages = job.messages
    if chat and isinstance(job.prompt, str):
        messages = [{"role": "user", "content": job.prompt}]
    try:
        if messages is None:
            delivery = RequestOptions(
                is_streamed=is_streamed, adapter=loaded.adapters.get(job.adapter)
            )
            return loaded.request(job.prompt, job.params, delivery)
        return Turn(
            loaded,
            Chat(messages=messages, adapter=job.adapter),
            job.params,
            is_streamed=is_streamed,
        ).request
    except InputError as error:
        raise InputError(f"{job.where}: {error}") from error


def _as_soon_as_in_order(
    jobs: dict[Request, Job], outputs: Iterable[RequestOutput]
) -> Iterator[tuple[Job, RequestOutput | None]]:
    """So that an interrupted run keeps what it finished. None for a request that failed."""
    early: dict[str, RequestOutput] = {}
    due = deque(jobs)
    try:
        for output in outputs:
            early[output.request_id] = output
            while due and due[0].id in early:
                yield jobs[due[0]], early.pop(due.popleft().id)
    except (InputError, EngineError):
        yield from ((jobs[request], early.get(request.id)) for request in due)
        raise


def _record(job: Job, output: RequestOutput | None) -> dict[str, object]:
    if output is None:
        return {"id": job.id, "error": f"{job.where} failed"}
    whole = asdict(output)
    record = {"id": job.id} | {
        name: whole[name] for name in ("adapter", "prompt", "prompt_logprobs", "outputs")
    }
    return {name: value for name, value in record.items() if value is not None}
