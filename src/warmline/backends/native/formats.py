"""Which arrays hold a module's weights, and how large a layer's state is.

csrc/kernels/kernels.h describes what is inside them.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from warmline.backends.arena import Array, Layout
from warmline.backends.blocks import BlockLayout
from warmline.backends.native import _native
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
from warmline.weights.precision import QUANTIZED, PrecisionPlan


class WeightLayout:
    def __init__(self, modules: Iterable[Module], plan: PrecisionPlan, source: Checkpoint) -> None:
        self.modules, self.plan, self.checkpoint = list(modules), plan, source
        self.index_of = {module.name: index for index, module in enumerate(self.modules)}
        self.quantized = [module for module in self.modules if plan[module.name] in QUANTIZED]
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
        if dtype in QUANTIZED:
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

    def bias(self, module: Module) -> Array | None:
        return self.arrays.get(bias_key(module))

    def matrices(self, module: Module) -> list[_native.Weights]:
        (outputs, inputs), scales = module.weight.shape, self.scales(module)
        format, bias = _native.Format[self.layout.plan[module.name]], self.bias(module)
        return [
            _native.Weights(
                format,
                inputs,
                outputs,
                panels,
                None if scales is None else scales[i],
                None if bias is None else bias[i],
            )
            for i, panels in enumerate(self.weight(module))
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
