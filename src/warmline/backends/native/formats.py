"""Which arrays hold a module's weights, and the cache's keys and values.

csrc/kernels/kernels.h describes what is inside them.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from warmline.backends.native import _native
from warmline.backends.native.arena import Array, Layout
from warmline.program.ops import Module, Norm, PagedState, Program
from warmline.weights.checkpoint import Checkpoint
from warmline.weights.precision import PrecisionPlan


class WeightLayout:
    def __init__(self, modules: Iterable[Module], plan: PrecisionPlan, source: Checkpoint) -> None:
        self.modules, self.plan, self.checkpoint = list(modules), plan, source
        self.index_of = {module.name: index for index, module in enumerate(self.modules)}
        self.arrays: Layout[str] = Layout()
        for module in self.modules:
            self._add(module)

    def weight_key(self, module: Module) -> str:
        """Tied modules share an array, unless it is balanced against one module's input."""
        dtype = self.plan[module.name]
        owner = module.name if dtype == "int8" else self.checkpoint.stored_name(module.weight)
        return f"{owner}:{dtype}"

    def balance_key(self, module: Module) -> str:
        """Of what each channel of its input is multiplied by before it is quantised."""
        return f"balance of {self.modules[self.index_of[module.name]].inputs[0]}"

    def _add(self, module: Module) -> None:
        dtype, key = self.plan[module.name], self.weight_key(module)
        if module.bias:
            self.arrays.add(bias_key(module), (module.output.width,))
        if isinstance(module, Norm):
            self.arrays.add(key, module.weight.shape)
            return
        outputs, inputs = module.weight.shape
        panels = math.ceil(outputs / _native.PANEL)
        if dtype == "int8":
            self.arrays.add(self.balance_key(module), (inputs,))
            self.arrays.add(scales_key(module), (panels * _native.PANEL,))
            inputs = _native.padded_width(inputs)
        self.arrays.add(key, (panels, inputs * _native.PANEL * np.dtype(dtype).itemsize), np.uint8)


def bias_key(module: Module) -> str:
    return f"{module.name}.bias"


def scales_key(module: Module) -> str:
    return f"{module.name}.scales"


@dataclass(frozen=True)
class PackedWeights:
    layout: WeightLayout
    arrays: Mapping[str, Array]
    lender: "PackedWeights | None" = None  # has the modules that these lack

    def of(self, module: Module) -> "PackedWeights":
        return self.lender if self.lender and module.name not in self.layout.index_of else self

    def balance(self, module: Module) -> Array:
        return self.arrays[self.layout.balance_key(module)]

    def weight(self, module: Module) -> Array:
        return self.arrays[self.layout.weight_key(module)]

    def bias(self, module: Module) -> Array | None:
        return self.arrays.get(bias_key(module))

    def matrix(self, module: Module) -> _native.Weights:
        outputs, inputs = module.weight.shape
        format = _native.Format[self.layout.plan[module.name]]
        scales = self.arrays.get(scales_key(module))
        return _native.Weights(
            format, inputs, outputs, self.weight(module), scales, self.bias(module)
        )


class BlockLayout:
    """A block holds each attention layer's state, by number, and each store, by name."""

    def __init__(self, programs: Sequence[Program], is_float32: bool) -> None:
        self.is_float32, self._layout = is_float32, Layout[int | str]()
        for program in programs:
            for layer, state in enumerate(program.states):
                self._layout.add(layer, (state_bytes(state, is_float32),), np.uint8)
            for store, width in program.stores.items():
                size = _native.BLOCK_TOKENS * width * (4 if is_float32 else 2)
                self._layout.add(store, (size,), np.uint8)
        self.size = self._layout.size

    def parts(self, cache: Array) -> dict[int | str, Array]:
        """Each with a row a block, as the cache has."""
        return {key: cache[:, span] for key, span in self._layout.spans().items()}


def state_bytes(state: PagedState, is_float32: bool) -> int:
    """Of one layer in one block."""
    return state.heads * _native.head_cache_bytes(state.head_size, 4 if is_float32 else 2)
