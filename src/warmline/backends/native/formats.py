"""Which arrays hold a module's weights, and how large a layer's state is.

csrc/kernels/kernels.h describes what is inside them.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from typing import NamedTuple

import numpy as np

from warmline.backends.arena import Array, Layout
from warmline.backends.blocks import BlockLayout
from warmline.backends.native import _native
from warmline.backends.native.stored_formats import native_format
from warmline.program.ops import (
    CacheGroup,
    Embed,
    Experts,
    LatentState,
    Linear,
    Module,
    Norm,
    PagedState,
    RecurrentState,
    State,
    Vector,
)
from warmline.program.program import Program
from warmline.weights.checkpoint import Checkpoint
from warmline.weights.precision import QUANTIZED, PrecisionPlan, stored_format


class InputFormat(NamedTuple):
    """How a linear's input is quantised. Linears that agree on this share the result."""

    group: int | None  # inputs per scale; None for int8 and int4, which rotate the whole row
    order: bytes = b""  # a digest of the order in which the weights want their inputs, if any


class WeightLayout:
    def __init__(self, modules: Iterable[Module], plan: PrecisionPlan, source: Checkpoint) -> None:
        self.modules, self.plan, self.checkpoint = list(modules), plan, source
        self.index_of = {module.name: index for index, module in enumerate(self.modules)}
        self.quantized = [module for module in self.modules if plan[module.name] in QUANTIZED]
        self.stored = {  # the modules that run as the checkpoint stores them
            module.name: native_format(format)
            for module in self.modules
            if (format := stored_format(module, plan, source))
        }
        self.input_formats: dict[str, InputFormat] = {}
        self.arrays: Layout[str] = Layout()
        for module in self.modules:
            self._add(module)

    def weight_key(self, module: Module) -> str:
        """Tied modules share an array, unless they are smoothed differently."""
        dtype, stored = self.plan[module.name], self.checkpoint.stored_name(module.weight)
        smoothing = self.smoothing_key(module) if dtype in QUANTIZED else ""
        return f"{stored}:{module.weight.part}:{dtype}:{smoothing}"

    def smoothing_key(self, module: Module) -> str:
        """Of the factors that scale each channel of its input before that is quantised."""
        reader = self.reader(module)
        return f"smoothing of {reader.inputs[0] if reader.inputs else reader.name}"

    def reader(self, module: Module) -> Module:
        """This layout's module of that name; for a quantised embedding, the head tied to it."""
        module = self.modules[self.index_of[module.name]]
        if not isinstance(module, Embed):
            return module
        stored_name = self.checkpoint.stored_name
        heads = (other for other in self.quantized[::-1] if isinstance(other, Linear))
        return next(
            (h for h in heads if stored_name(h.weight) == stored_name(module.weight)), module
        )

    def input_orders(self, module: Module) -> Array | None:
        """A row for each expert, if any of their stored columns are shuffled, as by act-order."""
        orders = [*map(self.checkpoint.input_order, module.weights)]
        if all(order is None for order in orders):
            return None
        in_order = np.arange(module.weight.shape[1], dtype=np.int32)
        return np.array([in_order if order is None else order for order in orders])

    def _add(self, module: Module) -> None:
        dtype, key = self.plan[module.name], self.weight_key(module)
        if module.bias:
            self.arrays.add(bias_key(module), (len(module.biases), *module.bias.shape))
        if isinstance(module, Norm | Vector):
            self.arrays.add(key, (math.prod(module.weight.shape),))
            return
        outputs, inputs = module.weight.shape
        count = module.count if isinstance(module, Experts) else 1
        panels = math.ceil(outputs / _native.PANEL)
        if format := self.stored.get(module.name):
            orders = self.input_orders(module)
            if orders is not None:
                self.arrays.add(f"{key} orders", orders.shape, np.int32)
            digest = b"" if orders is None else sha256(orders.data).digest()
            if format.activation_group:
                self.input_formats[module.name] = InputFormat(format.activation_group, digest)
            self.arrays.add(key, (count, panels, format.panel_bytes(inputs)), np.uint8)
            return
        if dtype in QUANTIZED:
            self.input_formats[module.name] = InputFormat(None)
            self.arrays.add(self.smoothing_key(module), smoothing_shape(module))
            self.arrays.add(f"{key} scales", (count, panels * _native.PANEL))
            row_bytes = _native.padded_width(inputs) // (2 if dtype == "int4" else 1)
        else:
            row_bytes = inputs * np.dtype(dtype).itemsize
        self.arrays.add(key, (count, panels, row_bytes * _native.PANEL), np.uint8)


def bias_key(module: Module) -> str:
    return f"{module.name}.bias"


def smoothing_shape(module: Module) -> tuple[int, int]:
    """A row for each expert, where each has an input of its own."""
    is_apart = isinstance(module, Experts) and not module.shares_input
    return len(module.weights) if is_apart else 1, module.weight.shape[1]


@dataclass(frozen=True)
class PackedWeights:
    layout: WeightLayout
    arrays: Mapping[str, Array]
    fallback: "PackedWeights | None" = None  # has the modules that these lack

    def of(self, module: Module) -> "PackedWeights":
        return self.fallback if self.fallback and module.name not in self.layout.index_of else self

    def smoothing(self, module: Module) -> Array:
        return self.arrays[self.layout.smoothing_key(module)]

    def weight(self, module: Module) -> Array:
        return self.arrays[self.layout.weight_key(module)]

    def scales(self, module: Module) -> Array | None:
        return self.arrays.get(f"{self.layout.weight_key(module)} scales")

    def orders(self, module: Module) -> Array | None:
        return self.arrays.get(f"{self.layout.weight_key(module)} orders")

    def bias(self, module: Module) -> Array | None:
        return self.arrays.get(bias_key(module))

    def matrices(self, module: Module) -> list[_native.Weights]:
        (outputs, inputs), all_panels = module.weight.shape, self.weight(module)
        scales, biases = (
            [None] * len(all_panels) if rows is None else list(rows)
            for rows in (self.scales(module), self.bias(module))
        )
        if stored := self.layout.stored.get(module.name):
            return [
                _native.Weights(stored, inputs, outputs, *arrays)
                for arrays in zip(all_panels, biases, strict=True)
            ]
        format = _native.Format[self.layout.plan[module.name]]
        return [
            _native.Weights(format, inputs, outputs, *arrays)
            for arrays in zip(all_panels, scales, biases, strict=True)
        ]


def head_bytes(state: State, format: _native.CacheFormat) -> int:
    """In one block."""
    if isinstance(state, LatentState):
        return _native.latent_cache_bytes(state.head_size, state.rope_size, format)
    if isinstance(state, PagedState):
        return _native.head_cache_bytes(state.head_size, format)
    if isinstance(state, RecurrentState):
        return 4 * _native.delta_block_floats(state.key_size, state.head_size)
    return 4 * _native.BLOCK_TOKENS * state.head_size


def block_layouts(programs: Sequence[Program], format: _native.CacheFormat) -> list[BlockLayout]:
    """By KV cache group."""
    size, store_element = partial(head_bytes, format=format), 4 if format.name == "float32" else 2
    return [BlockLayout(programs, group, size, store_element) for group in CacheGroup]
