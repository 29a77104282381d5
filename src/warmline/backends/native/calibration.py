"""Activation statistics for SmoothQuant-style smoothing, from a fixed sample of text.

The float model runs one op at a time, so only one matrix is in memory, and on the ordinary kernels,
so the statistics are the same bits on any machine.
"""

import math
from array import array
from collections.abc import Sequence

import numpy as np

from warmline.backends.arena import Array, allocate
from warmline.backends.native import _native
from warmline.backends.native.formats import WeightLayout, head_bytes, smoothing_shape
from warmline.backends.native.lowering import Lowering
from warmline.backends.native.packing import pack
from warmline.backends.native.schedule import Buffers, Section
from warmline.engine.step import BLOCK_TOKENS, Entry, Step
from warmline.program.ops import CacheGroup, Experts, Linear, Module, Norm, Stateful, Value, Vector
from warmline.program.program import Program
from warmline.system.progress import track
from warmline.weights.checkpoint import Checkpoint


def calibrate(
    program: Program, checkpoint: Checkpoint, samples: Sequence[list[int]], replay: _native.Replay
) -> dict[Value, Array]:
    """The sum of squares of each channel. First tokens count too: their activations are huge."""
    entries, blocks = [], 0
    for tokens in samples:
        first, blocks = blocks, blocks + math.ceil(len(tokens) / BLOCK_TOKENS)
        own = array("i", range(first, blocks))
        entries.append(Entry(array("i", tokens), [own for _ in CacheGroup], 0, len(tokens)))
    step, head, exact = Step.of(entries), program.head, _native.CacheFormat.float32
    ops = program.ops[: program.ops.index(head)]  # no linear reads its output, the largest by far
    buffers = Section(list(ops), sum(map(len, samples)), kept=head.inputs).allocate()
    last_use = {op.layer: op for op in ops if isinstance(op, Stateful)}

    energies: dict[Value, Array] = {}
    caches: dict[int | str, Array] = {}
    for op in track([*ops, head], "Calibrating"):
        if isinstance(op, Linear | Experts) and op.inputs[0] not in energies:
            energies[op.inputs[0]] = _energy(op, buffers)
        if op is head:
            break
        modules = [op] if isinstance(op, Module) else []
        plan = {
            m.name: "float32" if isinstance(m, Norm | Vector) else checkpoint.dtype(m.weight)
            for m in modules
        }
        layout = WeightLayout(modules, plan, checkpoint)
        weights = pack(layout, allocate(layout.arrays.size), {}, replay)
        if isinstance(op, Stateful) and op.layer not in caches:
            caches[op.layer] = np.zeros(
                (blocks, op.state.heads * head_bytes(op.state, exact)), np.uint8
            )
        for stage in Lowering(weights, buffers, caches, exact).stages([op]):
            replay.apply(stage, step)
        if isinstance(op, Stateful) and last_use[op.layer] is op:
            del caches[op.layer]
    return energies


def _energy(op: Linear | Experts, buffers: Buffers) -> Array:
    squares, energy = np.square(buffers[op.inputs[0]]), np.zeros(smoothing_shape(op))
    if isinstance(op, Experts) and not op.shares_input:
        chosen = buffers[op.inputs[1]][:, : op.slots].astype(np.intp)
        np.add.at(energy, chosen.ravel(), squares.reshape(chosen.size, -1))
    else:
        energy += squares.sum(axis=0, dtype=np.float64)
    return energy
