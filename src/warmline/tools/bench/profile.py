"""Where a load's time goes, and how near each kind of op comes to what this machine can do."""

import math
import time
from array import array
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from warmline.api.llm import LLM
from warmline.backends.arena import allocate
from warmline.backends.native import _native
from warmline.backends.native.backend import NativeBackend
from warmline.backends.native.expert_fusion import ExpertMlps, matmuls
from warmline.engine.step import Entry, Step
from warmline.errors import InputError
from warmline.program.ops import Attention, Experts, Linear, Op, Stateful
from warmline.sampling_params import SamplingParams
from warmline.tools.bench.speed import Load

WIDTH = 2048


class Ceilings(NamedTuple):
    """The roofline, measured with the int8 GEMM: on one row from memory, and many from cache."""

    bytes_a_second: float
    products_a_second: float


class Share(NamedTuple):
    of_time: float
    of_ceiling: float | None  # of the bandwidth or compute ceiling, whichever binds


def measure_ceilings(llm: LLM) -> Ceilings:
    replay = _backend(llm).replay

    def rate(outputs: int, rows: int, repeats: int) -> float:
        panels = allocate(outputs * WIDTH, huge_pages=True).reshape(-1, WIDTH * _native.PANEL)
        panels[:] = 129
        weights = _native.Weights(
            _native.Format.int8, WIDTH, outputs, panels, np.ones(outputs, "f"), None
        )
        x, y = np.ones((rows, WIDTH), "f"), np.zeros((rows, outputs + 16), "f")[:, :outputs]
        zeros = allocate(rows * _native.quantized_row_bytes(WIDTH)).reshape(rows, -1)
        stage = _native.Stage.linears([_native.Linear(0, weights, x, zeros, y)])
        step, best = (
            Step.of([Entry(array("i", [0] * rows), [[0] * rows], 0, rows)]),
            math.inf,
        )
        for _ in range(repeats):
            started = time.perf_counter()
            replay.apply(stage, step)
            best = min(best, time.perf_counter() - started)
        return outputs * WIDTH * rows / best

    return Ceilings(rate(2**18, 1, 5), rate(1024, 96, 50))


def profile(
    llm: LLM, load: Load, ceilings: Ceilings, random: np.random.Generator
) -> dict[str, Share]:
    """By kind of op. For a decoding load, the time of its prefill is left out."""
    backend, plan = _backend(llm), llm._loaded.plan
    prompts = random.integers(plan.model_config.vocabulary, size=(load.streams, load.prompt_tokens))

    def seconds(new_tokens: int) -> np.ndarray:
        params = SamplingParams(max_tokens=1 + new_tokens, temperature=0, ignore_eos=True)
        before, started = [spent for _, spent in backend.stage_seconds()], time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False)
        total = time.perf_counter() - started
        stages = np.subtract([spent for _, spent in backend.stage_seconds()], before)
        return np.append(stages, total - stages.sum())

    measured = seconds(load.new_tokens) - (seconds(0) if load.new_tokens else 0)
    spent, least = defaultdict[str, float](float), defaultdict[str, float](float)
    stages = [ops for ops, _ in backend.stage_seconds()]
    for ops, taken in zip(stages, measured, strict=False):
        kind = stage_kind(ops, plan.program.head.name)
        spent[kind] += taken
        least[kind] += _least_seconds(llm, ops, load, ceilings)
    spent["Python"] = max(0, measured[-1])
    return {
        kind: Share(taken / sum(spent.values()), least[kind] / taken if least[kind] else None)
        for kind, taken in sorted(spent.items(), key=lambda item: -item[1])
    }


def ceiling_rate(llm: LLM, load: Load, ceilings: Ceilings) -> float:
    """Tokens a second, if the linears ran at the ceilings and nothing else took any time."""
    tokens = load.streams * (load.new_tokens or load.prompt_tokens)
    return tokens / _least_seconds(llm, llm._loaded.plan.program.ops, load, ceilings)


def _least_seconds(llm: LLM, ops: Iterable[Op], load: Load, ceilings: Ceilings) -> float:
    plan, seconds = llm._loaded.plan, 0.0
    # The last layer's MLP, like the head, runs on only the last row of a prompt.
    tail = {op.name for op in matmuls(_backend(llm).schedule.tail.ops)}
    for op in matmuls(ops):
        is_one_each = load.new_tokens or op.name in tail
        rows = load.streams * (1 if is_one_each else load.prompt_tokens)
        dtype, size = plan.precision[op.name], math.prod(op.weight.shape)
        if (format := plan.checkpoint.format(op.weight)) and format.name == dtype:
            read = size * format.block_bytes / format.block_inputs
        else:
            read = size * (0.5 if dtype == "int4" else np.dtype(dtype).itemsize)
        if isinstance(op, Experts):  # those that any row chose, if routing is uniform
            read *= op.count * (1 - (1 - op.slots / op.count) ** rows)
            rows *= op.slots
        seconds += max(read / ceilings.bytes_a_second, size * rows / ceilings.products_a_second)
    return seconds * max(1, load.new_tokens)


def stage_kind(ops: list[Op], head: str) -> str:
    match ops:
        case []:
            return "sampler"
        case [Linear(name=name), *_]:
            return (
                "head"
                if name == head
                else "+".join(op.name.rpartition(".")[2] for op in ops if isinstance(op, Linear))
            )
        case [Experts() | ExpertMlps(), *_]:
            return "experts"
        case [Attention()]:
            return "attention"
        case [Stateful()]:
            return "recurrence"
    return "row ops"


def _backend(llm: LLM) -> NativeBackend:
    if not isinstance(backend := llm._loaded.engine.backend, NativeBackend):
        raise InputError("--profile needs the native backend, with one rank")
    return backend
