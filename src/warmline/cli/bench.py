"""`warmline bench`."""

import json
from collections import defaultdict
from dataclasses import replace
from typing import Annotated

import numpy as np
import typer

from warmline.api.llm import LLM
from warmline.cli.flags import AsJson, Model, with_options
from warmline.errors import InputError
from warmline.runtime.options import Options
from warmline.system.machine import all_cores, usable_cores
from warmline.system.progress import track
from warmline.tools.bench import report
from warmline.tools.bench.profile import Ceilings, Share, measure_ceilings, profile
from warmline.tools.bench.speculation import PROMPTS, decode
from warmline.tools.bench.speed import Load, tokens_a_second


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
    speculation: Annotated[bool, typer.Option("--speculation", help="Measure ngram too.")] = False,
    profiles: Annotated[bool, typer.Option("--profile", help="Show where the time goes.")] = False,
    threads_sweep: Annotated[
        bool, typer.Option("--threads-sweep", help="Repeat on 1, 2, 4... threads, up to all cores.")
    ] = False,
    as_json: AsJson = False,
    *,
    options: Options,
) -> None:
    """Measure tokens per second in prefill and decode, with the prefix cache off.

    Speculation is off too, unless it is asked for by a flag: then real prompts show its gain.

    With --lora-modules, each load also runs with its streams spread over those adapters.
    """
    loads = [
        Load(1, prompt_tokens, 0),
        *(Load(n, context, new_tokens) for n in streams or (1, 4, 16)),
    ]
    # All prompts are prefilled in one step, so that none of their time counts as decoding.
    options = replace(
        options.for_generation(),
        enable_prefix_caching=False,
        max_num_seqs=max(options.max_num_seqs, *(load.streams for load in loads)),
        max_num_batched_tokens=max(
            options.max_num_batched_tokens, *(load.streams * context for load in loads)
        ),
    )
    random, counts = np.random.default_rng(0), _thread_counts(options, threads_sweep)
    rates_by_threads = {}
    for threads in counts:
        own = replace(options, threads=threads)
        with LLM(model, **vars(own) | {"speculative_model": "none"}) as llm:
            rates = rates_by_threads[threads] = _rates(llm, loads * repeats, random)
            plan = llm._loaded.plan
            if not as_json and threads == counts[0]:
                print(report.describe(plan))
                print(
                    f"\nTokens per second: the median of {repeats}, and their range.\n"
                    f"The prompt has {prompt_tokens} tokens. "
                    f"Each stream starts with {context}, and makes {new_tokens}.\n"
                )
                print(report.header(rates))
            if not as_json:
                used = plan.rank_plans[0].summary.get("threads", threads or "")
                print(report.row(used, map(report.spread, rates.values())), flush=True)
            if threads == counts[-1]:
                ceilings = measure_ceilings(llm) if profiles else None
                shares = {x.name: profile(llm, x, ceilings, random) for x in loads if ceilings}
                is_asked = speculation or options.speculative_model not in ("ngram", "none")
                gains = _gains(llm, model, own) if is_asked else {}
    if as_json:
        sweep = rates_by_threads if threads_sweep else None
        extras = {"threads": sweep, "speculation": gains, "profile": shares}
        print(json.dumps(rates | {name: found for name, found in extras.items() if found}))
        return
    if gains:
        print("\nWith speculation")
    for name, found in gains.items():
        line = "{tokens_a_second:.1f}, {gain:.2f} times plain, {accepted} of {drafted} accepted"
        print(f"- {name}:", line.format(**found))
    if ceilings:
        _print_profile(ceilings, shares)


def _thread_counts(options: Options, is_sweep: bool) -> list[int | None]:
    """Powers of two, the default, and all the cores, which may include efficiency cores."""
    if not is_sweep:
        return [options.threads]
    if options.device == "cuda":
        raise InputError("--threads-sweep measures a CPU; leave out --device cuda")
    ranks = options.tensor_parallel_size
    most, default = options.threads or max(1, all_cores() // ranks), usable_cores() // ranks
    counts = {*(2**power for power in range(most.bit_length())), default, most}
    return [count for count in sorted(counts) if 0 < count <= most]


def _rates(llm: LLM, loads: list[Load], random: np.random.Generator) -> dict[str, list[float]]:
    rates: dict[str, list[float]] = defaultdict(list)
    for load in track(loads, "Measuring"):
        rates[load.name].append(tokens_a_second(llm, load, random))
        if llm.adapters:
            rates[f"{load.name}, adapters"].append(tokens_a_second(llm, load, random, llm.adapters))
    return rates


def _print_profile(ceilings: Ceilings, shares: dict[str, dict[str, Share]]) -> None:
    reading, multiplying = (rate / 1e9 for rate in ceilings)
    print(f"\nCeilings: {reading:.1f} GB/s of reads, and {multiplying:.0f} G multiply-adds/s")
    for name, kinds in shares.items():
        print(f"\n{name:<34} of time  of ceiling")
        for kind, (of_time, of_ceiling) in kinds.items():
            print(f"  {kind:<32} {of_time:7.1%}", f"{of_ceiling:11.0%}" if of_ceiling else "")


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
