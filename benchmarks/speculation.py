"""Speculation against plain decoding and llama.cpp: on real prompts, and where it can't help."""

import argparse
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
import transformers

from models import LARGE, SMALL
from peer_llamacpp import LlamaCpp
from report import print_row, spread
from warmline import LLM, SamplingParams
from warmline.system.machine import usable_cores
from warmline.tools.bench.speculation import PROMPTS, decode
from warmline.weights.sources.locate import locate
from workspace import WORKSPACE

TOKENS = 160


def load(model: str, drafter: str) -> LLM:
    return LLM(model, dtype="int8", speculative_model=drafter, disk_cache_bytes=0)


def real_prompts(
    model: str, drafters: list[str], rounds: int, temperature: float, prompts: dict
) -> None:
    with ExitStack() as stack:
        plain, *others = (stack.enter_context(load(model, d)) for d in ("none", *drafters))
        names = (f"{Path(drafter).name}: gain; accepted" for drafter in drafters)
        print_row(f"Temperature {temperature}", "Plain, tokens a second", *names, is_header=True)
        for name, prompt in prompts.items():
            runs = [
                [decode(llm, prompt, TOKENS, temperature) for llm in (plain, *others)]
                for _ in range(rounds)
            ]
            base, *columns = zip(*runs, strict=True)
            cells = []
            for column in columns:
                assert all(run.token_ids == base[0].token_ids for run in column), "tokens differ"
                gains = (
                    a.tokens_a_second / b.tokens_a_second for a, b in zip(column, base, strict=True)
                )
                share = sum(run.accepted for run in column) / max(
                    1, sum(run.drafted for run in column)
                )
                cells.append(f"{spread(gains)}; {share:.0%}")
            print_row(name, spread((run.tokens_a_second for run in base), 1), *cells)


def beside_llamacpp(model: str, rounds: int, prompts: dict) -> None:
    target, draft = (
        LlamaCpp(WORKSPACE, locate(name).downloaded().path, Path(name).name, usable_cores())
        for name in (model, SMALL)
    )
    print_row("With the 135M draft", "Warmline", "llama.cpp", "Ratio", is_header=True)
    with load(model, SMALL) as llm, target.serving(1, draft=draft) as server:
        for name, prompt in prompts.items():
            (read,) = llm.chat([{"role": "user", "content": prompt}], SamplingParams(max_tokens=0))
            ours, theirs = np.array(
                [
                    (
                        decode(llm, prompt, TOKENS).tokens_a_second,
                        server.complete(read.prompt_token_ids, TOKENS)["timings"][
                            "predicted_per_second"
                        ],
                    )
                    for _ in range(rounds)
                ]
            ).T
            print_row(name, spread(ours, 1), spread(theirs, 1), spread(ours / theirs))


def no_gain(model: str, rounds: int) -> None:
    """Whole requests are timed, so that a drafter's reading of the prompt counts."""
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as useless, ExitStack() as stack:
        config = transformers.AutoConfig.from_pretrained(SMALL, tie_word_embeddings=False)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
            useless
        )
        drafters = {"lookup": "ngram", "135M": SMALL, "random weights": useless}
        llms = [stack.enter_context(load(model, d)) for d in ("none", *drafters.values())]

        def seconds(llm: LLM, prompts: list, params: SamplingParams) -> float:
            started = time.perf_counter()
            llm.generate(prompts, params, use_tqdm=False)
            return time.perf_counter() - started

        print_row("Speed over plain decoding's", *drafters, is_header=True)
        for name, streams, tokens in (
            ("Random text", 1, 64),
            ("Greedy text", 1, 64),
            ("16 streams", 16, 32),
        ):
            times = np.zeros((rounds, len(llms)))
            for round in range(rounds):
                prompts = [f"Chapter {round}.{i}. It was the" for i in range(streams)]
                if name == "Random text":
                    prompts = random.integers(49152, size=(1, 32)).tolist()
                params = SamplingParams(
                    max_tokens=tokens,
                    temperature=5 if name == "Random text" else 0,
                    seed=round,
                    ignore_eos=True,
                )
                for index in random.permutation(len(llms)):
                    times[round, index] = seconds(llms[index], prompts, params)
            print_row(name, *map(spread, (times[:, :1] / times[:, 1:]).T))


def first_request(model: str, drafters: list[str], rounds: int) -> None:
    print_row("Drafter", "First request's time over the tenth's", is_header=True)
    for drafter in drafters:
        ratios = []
        for _ in range(rounds):
            with LLM(
                model, dtype="int8", speculative_model=drafter, enable_prefix_caching=False
            ) as llm:
                times = []
                for _ in range(10):
                    started = time.perf_counter()
                    decode(llm, PROMPTS["chat"], 24)
                    times.append(time.perf_counter() - started)
            ratios.append(times[0] / times[-1])
        print_row(Path(drafter).name, spread(ratios))


def main() -> None:
    parts = ["real", "peer", "floor", "first"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts, help=", ".join(parts))
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--drafter", action="append", help="in place of ngram and the 135M model")
    parser.add_argument("--prompt", action="append", choices=list(PROMPTS), help="in place of all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--temperature", type=float, default=0)
    given = parser.parse_args()
    drafters = given.drafter or ["ngram", SMALL]
    prompts = {name: PROMPTS[name] for name in given.prompt or PROMPTS}
    if "real" in given.parts:
        real_prompts(given.model, drafters, given.rounds, given.temperature, prompts)
    if "peer" in given.parts:
        beside_llamacpp(given.model, given.rounds, prompts)
    if "floor" in given.parts:
        no_gain(given.model, given.rounds)
    if "first" in given.parts:
        first_request(given.model, drafters, given.rounds)


if __name__ == "__main__":
    main()
