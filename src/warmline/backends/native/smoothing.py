"""SmoothQuant-style scaling: shares the rounding error between weights and activations.

A quantised linear computes W x as (W s) (x / s), with a Hadamard rotation and rounding of both
brackets. The error is least when s is the fourth root of each channel's energy, its sum of
squares, over that of its column of W.
"""

from collections import defaultdict

import numpy as np

from warmline.backends.arena import Array
from warmline.backends.native import _native
from warmline.backends.native.formats import WeightLayout, smoothing_shape
from warmline.backends.native.packing import column_squares
from warmline.program.ops import Module


class Smoothing:
    """`factors` has 1 / s, by module. Those that share an input share one, which is 1 until fit."""

    def __init__(self, layout: WeightLayout, replay: _native.Replay) -> None:
        self._layout, self._replay = layout, replay
        self.factors = {m.name: np.ones(smoothing_shape(m), np.float32) for m in layout.quantized}
        self._unfit: defaultdict[str, list[Module]] = defaultdict(list)
        for module in layout.quantized:
            self._unfit[layout.smoothing_key(module)].append(module)

    def fit(self, reader: Module, energy: Array) -> None:
        """To the energy of a quantised module's input."""
        modules = self._unfit.pop(self._layout.smoothing_key(reader), [])
        columns = np.zeros(energy.shape)
        for module in (module for module in modules if module.inputs):
            for index, tensor in enumerate(module.weights):
                squares = column_squares(tensor, self._layout.checkpoint, self._replay)
                columns[index % len(columns)] += squares
        factors = _factors(columns, energy).astype(np.float32)
        self.factors |= dict.fromkeys([module.name for module in modules], factors)


def _factors(columns: Array, energy: Array) -> Array:
    # A channel that is small on the sample may be large on other text, so each gains the median.
    ratios = [_relative(c) / (_relative(e) + 1) for c, e in zip(columns, energy, strict=True)]
    # Square roots, unlike powers, are rounded the same way by every library.
    return np.where(energy.any(axis=1, keepdims=True), np.sqrt(np.sqrt(ratios)), 1)


def _relative(squares: Array) -> Array:
    """To their median, with a floor, so that a silent channel is not scaled without bound."""
    typical = float(np.median(squares))
    return np.maximum(squares / typical, 1e-4) if typical > 0 else np.ones(len(squares))
