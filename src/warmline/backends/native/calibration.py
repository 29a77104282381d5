"""Measures what each linear reads, on a fixed sample of text, for int8 to be balanced against.

The float model runs one op at a time, so only one matrix is in memory, and on the ordinary kernels,
so the statistics are the same bits on any machine.
"""

import math
from array import array
from collections.abc import Sequence

import numpy as np

from warmline.backends.native import _native
from warmline.backends.native.arena import allocate
from warmline.backends.native.formats import WeightLayout, state_bytes
from warmline.backends.native.lowering import Lowering
from warmline.backends.native.packing import Moments, pack
from warmline.backends.native.schedule import Section
from warmline.engine.step import BLOCK_TOKENS, Entry, Step
from warmline.program.ops import Attention, Linear, Module, Norm, Program, Value
from warmline.progress import track
from warmline.weights.checkpoint import Checkpoint


def calibrate(
    program: Program, checkpoint: Checkpoint, samples: Sequence[list[int]], replay: _native.Replay
) -> dict[Value, Moments]:
    entries, blocks = [], 0
    for tokens in samples:
        first, blocks = blocks, blocks + math.ceil(len(tokens) / BLOCK_TOKENS)
        entries.append(Entry(array("i", tokens), array("i", range(first, blocks)), 0, len(tokens)))
    step = Step.of(entries)
    *ops, head = program.ops  # whose output, the largest by far, no linear reads
    buffers = Section(ops, sum(map(len, samples)), kept=head.inputs).allocate()

    moments: dict[Value, Moments] = {}
    for op in track(program.ops, "Calibrating"):
        if isinstance(op, Linear) and op.inputs[0] not in moments:
            moments[op.inputs[0]] = measure(buffers[op.inputs[0]], samples)
        if op is head:
            break
        modules = [op] if isinstance(op, Module) else []
        plan = {
            m.name: "float32" if isinstance(m, Norm) else checkpoint.dtype(m.weight)
            for m in modules
        }
        layout = WeightLayout(modules, plan, checkpoint)
        weights = pack(layout, allocate(layout.arrays.size), {}, replay)
        caches = {}
        if isinstance(op, Attention):
            caches[op.layer] = np.zeros((blocks, state_bytes(op.state, is_float32=True)), np.uint8)
        (stage,) = Lowering(weights, buffers, caches, is_float32_cache=True).stages([op])
        replay.apply(stage, step)
    return moments


def measure(x, samples):
    import os

    x = x.astype(np.float64)
    mode = os.environ.get("CAL", "")
    w = np.ones(len(x))
    first = np.cumsum([0] + [len(s) for s in samples[:-1]])
    mean = np.zeros(x.shape[1])
    if "m" in mode:
        mean = np.delete(x, first, 0).mean(0)
    d = (x - mean) ** 2
    if "n" in mode:
        e = d.mean(1)
        w = np.median(e) / e
        w[first] *= float(os.environ.get("FW", 1))
    v = (d * w[:, None]).mean(0)
    return Moments(
        mean.astype(np.float32),
        (v + float(os.environ.get("FL", 0)) * np.median(v)).astype(np.float32),
    )
