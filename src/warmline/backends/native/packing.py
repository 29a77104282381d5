"""Reads a checkpoint into the arrays that the kernels use."""

import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from warmline.backends.arena import Array
from warmline.backends.native import _native
from warmline.backends.native._native import PANEL
from warmline.backends.native.formats import PackedWeights, WeightLayout
from warmline.errors import LoadError
from warmline.program.ops import Module, Norm, Tensor, Vector
from warmline.weights.checkpoint import Checkpoint

CHUNK_VALUES = 2**22  # read at a time, which bounds the memory that packing needs
CHUNK_BYTES = 2**24  # the same, for stored formats
SUMMED_ROWS = 64  # by one task, in float32


def pack(
    layout: WeightLayout,
    memory: Array,
    smoothings: Mapping[str, Array],
    replay: _native.Replay,
    watch: Callable[[list[Module]], Iterable[Module]] = iter,
) -> PackedWeights:
    """Fills `memory`. Quantised modules need their smoothing factors."""
    packed, checkpoint = PackedWeights(layout, layout.arrays.views(memory)), layout.checkpoint
    repacked: set[str] = set()  # tied modules share an array
    for module in watch(layout.modules):
        bias, scales = packed.bias(module), packed.scales(module)
        if module.bias and bias is not None:
            bias[:] = [*map(checkpoint.read, module.biases)]
        if isinstance(module, Norm | Vector):
            packed.weight(module)[:] = checkpoint.read(module.weight).ravel()
        elif module.name in layout.stored:
            if (key := layout.weight_key(module)) not in repacked:
                _repack(module, packed, replay)
            repacked.add(key)
        elif scales is None:
            _pack_floats(module, packed, replay)
        else:
            packed.smoothing(module)[:] = smoothings[module.name]
            _pack_quantized(module, packed, scales, replay)
    return packed


def _repack(module: Module, packed: PackedWeights, replay: _native.Replay) -> None:
    """Rearranges a stored format's bits into panels. No weight changes."""
    checkpoint, format = packed.layout.checkpoint, packed.layout.stored[module.name]
    outputs, inputs = module.weight.shape
    if (orders := packed.orders(module)) is not None:
        orders[:] = packed.layout.input_orders(module)
    height = max(1, CHUNK_BYTES // format.panel_bytes(inputs)) * PANEL
    for tensor, panels in zip(module.weights, packed.weight(module), strict=True):
        for start in range(0, outputs, height):
            blocks = checkpoint.read_blocks(tensor, slice(start, start + height))
            own = panels[start // PANEL : (start + height) // PANEL]
            if not replay.repack(format, inputs, np.ascontiguousarray(blocks), own):
                raise LoadError(
                    f"{tensor.name} in {checkpoint.files[0]} has values that are not finite"
                )


def _pack_floats(module: Module, packed: PackedWeights, replay: _native.Replay) -> None:
    dtype, checkpoint = packed.layout.plan[module.name], packed.layout.checkpoint
    for tensor, panels in zip(module.weights, packed.weight(module).view(dtype), strict=True):
        for run in _chunks(tensor):
            rows = checkpoint.read_floats(tensor, run)
            if not replay.column_squares(_exported(rows), np.empty(tensor.shape[1], np.float32)):
                raise _not_finite(tensor, checkpoint)
            narrows = dtype == "float16" and rows.dtype != dtype
            if narrows and float(np.abs(rows).max()) > float(np.finfo(np.float16).max):
                raise LoadError(
                    f"{module.name} has weights too large for float16; add it to keep_in_fp32"
                )
            fill_panels(panels[run.start // PANEL :], rows)


def fill_panels(panels: Array, rows: Array) -> None:
    """Float panels, from the first on. Lanes after the last row are left as they are."""
    whole, rest = divmod(len(rows), PANEL)
    bits = f"u{panels.itemsize}"  # which NumPy moves faster than a type that it does not know
    lanes = panels.view(bits).reshape(len(panels), -1, PANEL).transpose(0, 2, 1)
    rows = rows.astype(panels.dtype, copy=False).view(bits)
    lanes[:whole] = rows[: whole * PANEL].reshape(whole, PANEL, rows.shape[1])
    if rest:
        lanes[whole, :rest] = rows[-rest:]


def _pack_quantized(
    module: Module, packed: PackedWeights, scales: Array, replay: _native.Replay
) -> None:
    format, factors = _native.Format[packed.layout.plan[module.name]], 1 / packed.smoothing(module)
    checkpoint, weight = packed.layout.checkpoint, packed.weight(module)
    for index, tensor in enumerate(module.weights):
        for run in _chunks(tensor):
            rows = _exported(checkpoint.read_floats(tensor, run))
            panels = weight[index, run.start // PANEL : run.stop // PANEL]
            if not replay.pack(
                format, rows, factors[index % len(factors)], panels, scales[index, run]
            ):
                raise _not_finite(tensor, checkpoint)


def column_squares(tensor: Tensor, checkpoint: Checkpoint, replay: _native.Replay) -> Array:
    """The sum of squares of each column, in an order that does not depend on the threads."""
    total = np.zeros(tensor.shape[1])
    for run in _chunks(tensor):
        rows = _exported(checkpoint.read_floats(tensor, run))
        sums = np.empty((math.ceil(len(rows) / SUMMED_ROWS), len(total)), np.float32)
        if not replay.column_squares(rows, sums):
            raise _not_finite(tensor, checkpoint)
        total += sums.sum(axis=0, dtype=np.float64)
    return total


def _chunks(tensor: Tensor) -> list[slice]:
    """Runs of a matrix's rows, in whole panels."""
    outputs, inputs = tensor.shape
    height = max(1, CHUNK_VALUES // inputs // PANEL) * PANEL
    return [slice(start, start + height) for start in range(0, outputs, height)]


def _exported(rows: Array) -> Array:
    """As native code takes them."""
    rows = np.ascontiguousarray(rows)
    return rows.view(np.uint16) if rows.dtype.name == "bfloat16" else rows


def _not_finite(tensor: Tensor, checkpoint: Checkpoint) -> LoadError:
    for run in _chunks(tensor):
        checkpoint.read(tensor, run)  # whose own refusal names the file
    return LoadError(f"{tensor.name} has values that are not finite")
