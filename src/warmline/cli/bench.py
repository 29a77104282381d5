"""`warmline bench`."""

import json
from collections import defaultdict
from dataclasses import replace
from statistics import median
from typing import Annotated

import numpy as np
import typer

from warmline.api import LLM
from warmline.cli.flags import AsJson, Model, with_options
from warmline.measure.speed import Load, tokens_a_second
from warmline.options import Options
from warmline.progress import track


@with_options
def bench(
    model: Model,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="Length of the timed prompt.")] = 512,
    streams: Annotated[
        list[int] | None, typer.Option(min=1, help="Streams to decode; 1, 4 and 16 by default.")
    ] = None,
    context: Annotated[int, typer.Option(min=1, help="Length of each stream's prompt.")] = 16,
    new_tokens: Annotated[int, typer.Option(min=1, help="Timed tokens in each stream.")] = 24,
    repeats: Annotated[int, typer.Option(min=1)] = 5,
    as_json: AsJson = False,
    *,
    options: Options,
) -> None:
    """Measure tokens a second, reading a prompt and decoding, with the prefix cache off.

    With --lora-modules, each load also runs with its streams spread over those adapters.
    """
    loads = [
        Load(1, prompt_tokens, 0),
        *(Load(n, context, new_tokens) for n in streams or (1, 4, 16)),
    ]
    # All prompts are read in one step, so that none of their time counts as decoding.
    options = replace(
        options,
        enable_prefix_caching=False,
        max_num_seqs=max(options.max_num_seqs, *(load.streams for load in loads)),
        max_num_batched_tokens=max(
            options.max_num_batched_tokens, *(load.streams * context for load in loads)
        ),
    )
    random = np.random.default_rng(0)
    rates: dict[str, list[float]] = defaultdict(list)
    with LLM(model, **vars(options)) as llm:
        for load in track(loads * repeats, "Measuring"):
            rates[load.name].append(tokens_a_second(llm, load, random))
            if llm.adapters:
                rate = tokens_a_second(llm, load, random, llm.adapters)
                rates[f"{load.name}, adapters"].append(rate)
    if as_json:
        print(json.dumps(rates))
        return
    print(f"Tokens a second: the median of {repeats}, and their range")
    width = max(map(len, rates))
    for name, runs in rates.items():
        print(f"{name:>{width}} {median(runs):9.1f}   ({min(runs):.1f} to {max(runs):.1f})")
