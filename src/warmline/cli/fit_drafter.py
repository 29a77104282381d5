"""`warmline fit-drafter`."""

from contextlib import closing
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated

import typer

from warmline.cli.flags import Model, with_options
from warmline.errors import InputError, check_choice, require_extra
from warmline.outputs import RequestOutput
from warmline.runtime.loaded_model import LoadedModel
from warmline.runtime.options import Options
from warmline.runtime.prompt_lists import in_order
from warmline.sampling_params import SamplingParams
from warmline.spec_decode.loading import HEADS
from warmline.system.progress import track
from warmline.tools.batch.jobs import Job, read_jobs
from warmline.tools.drafter_training.prompts import default_prompts

KINDS = tuple(kind for kind in HEADS if kind != "mtp")  # which only its makers train


@with_options
def fit_drafter(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new folder.")] = Path("drafter"),
    kind: Annotated[str, typer.Option(help=", ".join(KINDS))] = "eagle3",
    file: Annotated[
        Path | None, typer.Option("--file", "-f", help="Prompts like yours, as for `generate`.")
    ] = None,
    replies: Annotated[int, typer.Option(min=2, help="To generate and learn from.")] = 500,
    max_tokens: Annotated[int, typer.Option(min=8, help="In each reply.")] = 160,
    epochs: Annotated[int, typer.Option(min=1)] = 3,
    *,
    options: Options,
) -> None:
    """Train a draft head on the model's own replies, for use as --speculative-model."""
    check_choice("--kind", kind, KINDS)
    require_extra("fit-drafter", "torch", "torch")
    if output.exists() and any(output.iterdir()):
        raise InputError(f"{output} is not empty; name a new folder with --output")
    from warmline.tools.drafter_training import samples, training

    params = SamplingParams(max_tokens=max_tokens, temperature=0.7)
    jobs = read_jobs(file, params) if file else [Job(params, text) for text in default_prompts()]
    if len(jobs) < 2:
        raise InputError("give at least two prompts: some are held out, to measure the head")
    output.mkdir(parents=True, exist_ok=True)  # so that a bad path is reported before the work
    # Held-out prompts are answered greedily, so that a draft token is plainly right or wrong.
    held_out = max(1, min(len(jobs), replies) // 20)
    jobs = [*jobs[:held_out], *islice(cycle(jobs[held_out:]), replies - held_out)]
    jobs = [
        replace(
            job, params=replace(job.params, seed=i, n=1, temperature=0 if i < held_out else 0.7)
        )
        for i, job in enumerate(jobs)
    ]
    options = options.for_generation()
    with closing(LoadedModel(model, replace(options, disk_cache_bytes=0))) as loaded:
        outputs = _answer(loaded, jobs)
    found = samples.with_hidden_states(model, options, outputs)
    head = training.train(kind, loaded.plan, found[held_out:], epochs)
    training.save(head, output)
    accepted = training.accuracy(head, found[:held_out])
    print(f"First draft tokens accepted, on held-out replies: {accepted:.1%}")
    print(f"Use it with --speculative-model {output.resolve()}")


def _answer(loaded: LoadedModel, jobs: list[Job]) -> list[RequestOutput]:
    is_chat = bool(loaded.template.sources)
    requests = [job.start(loaded, is_chat)[0] for job in jobs]
    with closing(loaded.run(requests)) as outputs:
        return in_order(requests, track(outputs, "Generating", len(jobs)))
