"""Which arrays hold a module's weights, and the cache's keys and values.

csrc/kernels/kernels.h describes what is inside them.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from warmline.backends.native import _native
from warmline.backends.native.arena import Array, Layout
from warmline.program.ops import Module, Norm, PagedState, Value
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
            self.arrays.add(balance_key(module.inputs[0]), (inputs,))
            self.arrays.add(scales_key(module), (panels * _native.PANEL,))
            inputs = _native.padded_width(inputs)
        self.arrays.add(key, (panels, inputs * _native.PANEL * np.dtype(dtype).itemsize), np.uint8)


def bias_key(module: Module) -> str:
    return f"{module.name}.bias"


def scales_key(module: Module) -> str:
    return f"{module.name}.scales"


def balance_key(value: Value) -> str:
    """What each channel of a value is multiplied by before it is quantised."""
    return f"balance of {value}"


@dataclass(frozen=True)
class PackedWeights:
    layout: WeightLayout
    arrays: Mapping[str, Array]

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


def state_bytes(state: PagedState, is_float32: bool) -> int:
    """Of one layer in one block."""
    return state.heads * _native.head_cache_bytes(state.head_size, 4 if is_float32 else 2)
