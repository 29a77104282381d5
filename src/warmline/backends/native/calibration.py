"""Activation statistics for SmoothQuant-style smoothing, from a fixed sample of text.

The model runs one op at a time, so only one matrix is in memory, and on the ordinary kernels, so
the statistics are the same bits on any machine. A linear's input is known before it runs, so it
can be smoothed first and run in int8, which is several times quicker than floats.
"""

import math
from array import array
from collections.abc import Sequence
from itertools import count

import numpy as np

from warmline.backends.arena import Array, allocate
from warmline.backends.native import _native
from warmline.backends.native.formats import (
    PackedWeights,
    WeightLayout,
    head_bytes,
    smoothing_shape,
)
from warmline.backends.native.lowering import Lowering
from warmline.backends.native.packing import pack
from warmline.backends.native.schedule import Buffers, Quantize, Section, quantize_inputs
from warmline.backends.native.smoothing import Smoothing
from warmline.engine.step import BLOCK_TOKENS, Entry, Step
from warmline.program.ops import CacheGroup, Experts, Linear, Module, Norm, Stateful, Vector
from warmline.program.program import Program
from warmline.system.progress import track


def calibrate(
    program: Program, layout: WeightLayout, samples: Sequence[list[int]], replay: _native.Replay
) -> dict[str, Array]:
    """The smoothing factors of each quantised module."""
    smoothing, checkpoint = Smoothing(layout, replay), layout.checkpoint
    if not samples:
        return smoothing.factors
    step, head, exact = _step(samples), program.head, _native.CacheFormat.float32
    body = program.ops[: program.ops.index(head)]  # no linear reads its output, the largest by far
    formats = {module.name: layout.input_formats[module.name] for module in layout.quantized}
    ops = [*quantize_inputs(body, formats, count(len(program.ops)))]
    buffers = Section(ops, sum(map(len, samples)), kept=head.inputs).allocate()
    last_use = {op.layer: op for op in ops if isinstance(op, Stateful)}

    def dtype(module: Module) -> str:
        if isinstance(module, Linear | Experts) and module.name in formats:
            return "int8"
        return "float32" if isinstance(module, Norm | Vector) else checkpoint.dtype(module.weight)

    caches: dict[int | str, Array] = {}
    reused = allocate(0)  # by the linears in turn, since fresh pages are slow
    for op in track(ops, "Calibrating"):
        reader = op.reader if isinstance(op, Quantize) else op
        modules = [reader] if isinstance(reader, Module) else []
        own = WeightLayout(modules, {module.name: dtype(module) for module in modules}, checkpoint)
        if own.quantized and len(reused) < own.arrays.size:
            reused = allocate(own.arrays.size, huge_pages=True)
        memory = reused if own.quantized else allocate(own.arrays.size)
        if isinstance(op, Quantize):
            smoothing.fit(op.reader, _energy(op.reader, buffers))
            weights = PackedWeights(own, own.arrays.views(memory))
            weights.smoothing(op.reader)[:] = smoothing.factors[op.reader.name]
        else:
            weights = pack(own, memory, smoothing.factors, replay)
        if isinstance(op, Stateful) and op.layer not in caches:
            blocks = len(step.block_tables[0].values)
            size = op.state.heads * head_bytes(op.state, exact)
            caches[op.layer] = np.zeros((blocks, size), np.uint8)
        for stage in Lowering(weights, buffers, caches, exact).stages([op]):
            replay.apply(stage, step)
        if isinstance(op, Stateful) and last_use[op.layer] is op:
            del caches[op.layer]
    if isinstance(head, Linear) and head.name in formats:
        smoothing.fit(head, _energy(head, buffers))
    return smoothing.factors


def _step(samples: Sequence[list[int]]) -> Step:
    entries, blocks = [], 0
    for tokens in samples:
        first, blocks = blocks, blocks + math.ceil(len(tokens) / BLOCK_TOKENS)
        own = array("i", range(first, blocks))
        entries.append(Entry(array("i", tokens), [own for _ in CacheGroup], 0, len(tokens)))
    return Step.of(entries)


def _energy(op: Linear | Experts, buffers: Buffers) -> Array:
    """The sum of squares of each channel. First tokens count too: their activations are huge."""
    squares, energy = np.square(buffers[op.inputs[0]]), np.zeros(smoothing_shape(op))
    if isinstance(op, Experts) and not op.shares_input:
        chosen = buffers[op.inputs[1]][:, : op.slots].astype(np.intp)
        np.add.at(energy, chosen.ravel(), squares.reshape(chosen.size, -1))
    else:
        energy += squares.sum(axis=0, dtype=np.float64)
    return energy
