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
from warmline.measure.speculation import PROMPTS, decode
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
    speculation: Annotated[bool, typer.Option("--speculation", help="Measure lookup too.")] = False,
    as_json: AsJson = False,
    *,
    options: Options,
) -> None:
    """Measure tokens a second, reading a prompt and decoding, with the prefix cache off.

    Speculation is off too, unless it is asked for by a flag: then real prompts show its gain.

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
    with LLM(model, **vars(options) | {"speculative_model": "none"}) as llm:
        for load in track(loads * repeats, "Measuring"):
            rates[load.name].append(tokens_a_second(llm, load, random))
            if llm.adapters:
                rate = tokens_a_second(llm, load, random, llm.adapters)
                rates[f"{load.name}, adapters"].append(rate)
        is_asked = speculation or options.speculative_model not in ("ngram", "none")
        gains = _gains(llm, model, options) if is_asked else {}
    if as_json:
        print(json.dumps(rates | ({"speculation": gains} if gains else {})))
        return
    print(f"Tokens a second: the median of {repeats}, and their range")
    width = max(map(len, rates))
    for name, runs in rates.items():
        print(f"{name:>{width}} {median(runs):9.1f}   ({min(runs):.1f} to {max(runs):.1f})")
    for name, found in gains.items():
        line = "{tokens_a_second:9.1f}   {gain:.2f} times plain, {accepted} of {drafted} accepted"
        print(f"{name:>{width}}", line.format(**found))


def _gains(plain: LLM, model: str, options: Options) -> dict[str, dict[str, float]]:
    gains = {}
    with LLM(model, **vars(options)) as llm:
        for name, prompt in track(PROMPTS.items(), "Speculating"):
            base, (rate, drafted, accepted, _) = (decode(each, prompt, 96) for each in (plain, llm))
            gains[name] = {
                "tokens_a_second": rate,
                "gain": rate / base.tokens_a_second,
                "drafted": drafted,
                "accepted": accepted,
            }
    return gains
