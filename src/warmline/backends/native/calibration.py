"""Measures what each linear reads, on a fixed sample of text, for int8 to be balanced against.

The float model runs one op at a time, so only one matrix is in memory, and on the ordinary kernels,
so the statistics are the same bits on any machine.
"""

import math
from array import array
from collections.abc import Sequence

import numpy as np

from warmline.backends.native import _native
from warmline.backends.native.arena import Array, allocate
from warmline.backends.native.formats import WeightLayout, state_bytes
from warmline.backends.native.lowering import Lowering
from warmline.backends.native.packing import pack
from warmline.backends.native.schedule import Section
from warmline.engine.step import BLOCK_TOKENS, Entry, Step
from warmline.program.ops import Attention, Linear, Module, Norm, Program, Value
from warmline.progress import track
from warmline.weights.checkpoint import Checkpoint


def calibrate(
    program: Program, checkpoint: Checkpoint, samples: Sequence[list[int]], replay: _native.Replay
) -> dict[Value, Array]:
    """The sum of squares of each channel. First tokens count too: their activations are huge."""
    entries, blocks = [], 0
    for tokens in samples:
        first, blocks = blocks, blocks + math.ceil(len(tokens) / BLOCK_TOKENS)
        entries.append(Entry(array("i", tokens), array("i", range(first, blocks)), 0, len(tokens)))
    step = Step.of(entries)
    *ops, head = program.ops  # whose output, the largest by far, no linear reads
    buffers = Section(ops, sum(map(len, samples)), kept=head.inputs).allocate()

    energies: dict[Value, Array] = {}
    for op in track(program.ops, "Calibrating"):
        if isinstance(op, Linear) and op.inputs[0] not in energies:
            energies[op.inputs[0]] = np.square(buffers[op.inputs[0]]).sum(axis=0, dtype=np.float64)
        if op is head:
            break
        modules = [op] if isinstance(op, Module) else []
        plan = {
            m.name: "float32" if isinstance(m, Norm) else checkpoint.dtype(m.weight)
            for m in modules
        }
        layout = WeightLayout(modules, plan, checkpoint)
        weights = pack(layout, allocate(layout.arrays.size), {}, replay)
        caches: dict[int | str, Array] = {}
        if isinstance(op, Attention):
            caches[op.layer] = np.zeros((blocks, state_bytes(op.state, is_float32=True)), np.uint8)
        (stage,) = Lowering(weights, buffers, caches, is_float32_cache=True).stages([op])
        replay.apply(stage, step)
    return energies
