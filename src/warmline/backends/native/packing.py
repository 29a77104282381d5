"""Reads a checkpoint into the arrays that the kernels use."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from warmline.backends.arena import Array
from warmline.backends.native import _native
from warmline.backends.native._native import PANEL
from warmline.backends.native.formats import PackedWeights, WeightLayout
from warmline.errors import LoadError
from warmline.program.ops import Module, Norm, Tensor, Vector
from warmline.weights.checkpoint import Checkpoint

CHUNK_VALUES = 2**21  # read at a time, which bounds the memory that packing needs
CHUNK_BYTES = 2**24  # the same, for stored formats


def pack(
    layout: WeightLayout,
    memory: Array,
    smoothings: Mapping[str, Array],
    replay: _native.Replay,
    watch: Callable[[list[Module]], Iterable[Module]] = iter,
) -> PackedWeights:
    """Fills `memory`, which must be zeros. Quantised modules need their smoothing factors."""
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
            _pack_floats(module, packed)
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


def _pack_floats(module: Module, packed: PackedWeights) -> None:
    dtype = packed.layout.plan[module.name]
    for tensor, panels in zip(module.weights, packed.weight(module).view(dtype), strict=True):
        for start, rows in chunks(tensor, packed.layout.checkpoint):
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


def _pack_quantized(
    module: Module, packed: PackedWeights, scales: Array, replay: _native.Replay
) -> None:
    format, factors = _native.Format[packed.layout.plan[module.name]], 1 / packed.smoothing(module)
    for index, tensor in enumerate(module.weights):
        for start, rows in chunks(tensor, packed.layout.checkpoint):
            end = start + len(rows)
            panels = packed.weight(module)[index, start // PANEL : end // PANEL]
            replay.pack(
                format, rows, factors[index % len(factors)], panels, scales[index, start:end]
            )


def chunks(tensor: Tensor, checkpoint: Checkpoint) -> Iterator[tuple[int, Array]]:
    """A matrix's rows in whole panels, the last filled up with zeros, and where each run starts."""
    outputs, inputs = tensor.shape
    height = max(1, CHUNK_VALUES // inputs // PANEL) * PANEL
    for start in range(0, outputs, height):
        rows = checkpoint.read(tensor, slice(start, start + height))
        yield start, np.pad(rows, ((0, -len(rows) % PANEL), (0, 0))) if len(rows) % PANEL else rows
