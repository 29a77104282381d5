"""Reads a checkpoint into the arrays that the kernels use.

An int8 linear computes W x as (W s) (x / s), with both brackets rotated and rounded. The rounding
error is least when s is the fourth root of each channel's energy, its sum of squares, over that of
its column of W.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from warmline.backends.native import _native
from warmline.backends.native._native import PANEL
from warmline.backends.native.arena import Array
from warmline.backends.native.formats import PackedWeights, WeightLayout, scales_key
from warmline.errors import LoadError
from warmline.program.ops import Module, Norm, Value
from warmline.weights.checkpoint import Checkpoint

CHUNK_VALUES = 2**21  # read at a time, which bounds the memory that packing needs


def pack(
    layout: WeightLayout,
    memory: Array,
    energies: Mapping[Value, Array],
    replay: _native.Replay,
    watch: Callable[[list[Module]], Iterable[Module]] = iter,
) -> PackedWeights:
    """Fills `memory`, which must be zeros. An input without an energy is left unbalanced."""
    packed = PackedWeights(layout, layout.arrays.views(memory))
    checkpoint = layout.checkpoint
    int8 = [module for module in layout.modules if layout.plan[module.name] == "int8"]
    balanced: set[Value] = set()
    for module in watch(layout.modules):
        bias = packed.bias(module)
        if module.bias and bias is not None:
            bias[:] = checkpoint.read(module.bias)
        if isinstance(module, Norm):
            packed.weight(module)[:] = checkpoint.read(module.weight)
        elif layout.plan[module.name] != "int8":
            _pack_floats(module, packed)
        else:
            (x,) = module.inputs
            if x not in balanced:
                balanced.add(x)
                readers = [other for other in int8 if other.inputs == module.inputs]
                packed.balance(module)[:] = _balance(readers, energies.get(x), checkpoint)
            _pack_int8(module, packed, replay)
    return packed


def _pack_floats(module: Module, packed: PackedWeights) -> None:
    dtype = packed.layout.plan[module.name]
    panels = packed.weight(module).view(dtype)
    for start, rows in _chunks(module, packed.layout.checkpoint):
        if dtype == "float16" and np.abs(rows).max() > np.finfo(np.float16).max:
            raise LoadError(
                f"{module.name} has weights too large for float16; add it to keep_in_fp32"
            )
        fill_panels(panels[start // PANEL :], rows)


def fill_panels(panels: Array, rows: Array) -> None:
    """Float panels, from the first on. Lanes after the last row are left as they are."""
    whole, rest = divmod(len(rows), PANEL)
    bits = f"u{panels.itemsize}"  # which NumPy moves faster than a type that it does not know
    lanes = panels.view(bits).reshape(len(panels), -1, PANEL).transpose(0, 2, 1)
    rows = rows.astype(panels.dtype, copy=False).view(bits)
    lanes[:whole] = rows[: whole * PANEL].reshape(whole, PANEL, rows.shape[1])
    if rest:
        lanes[whole, :rest] = rows[-rest:]


def _pack_int8(module: Module, packed: PackedWeights, replay: _native.Replay) -> None:
    factors = 1 / packed.balance(module)
    panels, scales = packed.weight(module), packed.arrays[scales_key(module)]
    for start, rows in _chunks(module, packed.layout.checkpoint):
        end = start + len(rows)
        replay.pack_int8(rows, factors, panels[start // PANEL : end // PANEL], scales[start:end])


def _balance(readers: list[Module], energy: Array | None, checkpoint: Checkpoint) -> Array:
    """1 / s. Linears that share an input share one."""
    columns = np.zeros(readers[0].inputs[0].width)
    if energy is None:
        return np.ones_like(columns)
    for module in readers:
        for _, rows in _chunks(module, checkpoint):
            columns += np.square(rows).sum(axis=0)
    # A channel that is quiet on the sample may be loud on other text, so each gains the median.
    energy = _relative(energy) + 1
    # Square roots, unlike powers, are rounded the same way by every library.
    return np.sqrt(np.sqrt(_relative(columns) / energy))


def _relative(squares: Array) -> Array:
    """To their median, with a floor, so that a silent channel is not scaled without bound."""
    typical = float(np.median(squares))
    return np.maximum(squares / typical, 1e-4) if typical > 0 else np.ones(len(squares))


def _chunks(module: Module, checkpoint: Checkpoint) -> Iterator[tuple[int, Array]]:
    """A matrix's rows in whole panels, the last filled up with zeros, and where each run starts."""
    outputs, inputs = module.weight.shape
    height = max(1, CHUNK_VALUES // inputs // PANEL) * PANEL
    for start in range(0, outputs, height):
        rows = checkpoint.read(module.weight, slice(start, start + height))
        yield start, np.pad(rows, ((0, -len(rows) % PANEL), (0, 0))) if len(rows) % PANEL else rows
