"""SmoothQuant-style scaling: shares the rounding error between weights and activations.

A quantised linear computes W x as (W s) (x / s), with a Hadamard rotation and rounding of both
brackets. The error is least when s is the fourth root of each channel's energy, its sum of
squares, over that of its column of W.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from warmline.backends.arena import Array
from warmline.backends.native.formats import WeightLayout, smoothing_shape
from warmline.backends.native.packing import chunks
from warmline.program.ops import Module, Value
from warmline.weights.checkpoint import Checkpoint


def find_smoothing(layout: WeightLayout, energies: Mapping[Value, Array]) -> dict[str, Array]:
    """1 / s, by module. Those that share an input share one, which is 1 if it has no energy."""
    sharing: defaultdict[str, list[Module]] = defaultdict(list)
    for module in layout.quantized:
        sharing[layout.smoothing_key(module)].append(module)
    smoothings: dict[str, Array] = {}
    for modules in sharing.values():
        readers = [module for module in modules if module.inputs]
        smoothing = np.ones(smoothing_shape(modules[0]))
        if readers and (energy := energies.get(readers[0].inputs[0])) is not None:
            smoothing = _smoothing(readers, energy, layout.checkpoint)
        smoothings |= dict.fromkeys([module.name for module in modules], smoothing)
    return smoothings


def _smoothing(readers: list[Module], energy: Array, checkpoint: Checkpoint) -> Array:
    columns = np.zeros(energy.shape)
    for module in readers:
        for index, tensor in enumerate(module.weights):
            for _, rows in chunks(tensor, checkpoint):
                columns[index % len(columns)] += np.square(rows).sum(axis=0)
    # A channel that is small on the sample may be large on other text, so each gains the median.
    ratios = [_relative(c) / (_relative(e) + 1) for c, e in zip(columns, energy, strict=True)]
    # Square roots, unlike powers, are rounded the same way by every library.
    return np.where(energy.any(axis=1, keepdims=True), np.sqrt(np.sqrt(ratios)), 1)


def _relative(squares: Array) -> Array:
    """To their median, with a floor, so that a silent channel is not scaled without bound."""
    typical = float(np.median(squares))
    return np.maximum(squares / typical, 1e-4) if typical > 0 else np.ones(len(squares))
