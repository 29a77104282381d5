"""Packs an adapter's patches into one buffer, in the order that a forward pass reads them."""

import math

import numpy as np

from warmline.backends.arena import Array, Layout, allocate
from warmline.backends.native import _native
from warmline.backends.native._native import PANEL, Kind
from warmline.backends.native.formats import WeightLayout
from warmline.backends.native.packing import fill_panels
from warmline.lora.patch import Expert, Patch, own_rows
from warmline.program.ops import Embed, Linear, Module
from warmline.weights.checkpoint import Checkpoint


class AdapterLayout:
    """Where an adapter's arrays lie. They hold only this rank's outputs."""

    def __init__(self, patches: list[Patch], weights: WeightLayout) -> None:
        self._patches, self._weights = patches, weights
        shards = {module.name: module for module in weights.modules}
        self._shards = {patch.module.name: patch.own_module(shards) for patch in patches}
        self.arrays: Layout[tuple[str, str]] = Layout()
        for patch in patches:
            name, element = patch.module.name, np.dtype(self._dtype(patch)).itemsize
            for role, matrix in self._matrices(patch).items():
                shape = (math.ceil(len(matrix) / PANEL), matrix.shape[1] * PANEL * element)
                self.arrays.add((name, role), shape, np.uint8)
            for role, is_there in (("scale", patch.has_scale), ("shift", patch.has_shift)):
                if is_there:
                    self.arrays.add((name, role), (self._own(patch).channels,))

    def pack(self, checkpoint: Checkpoint) -> Array:
        memory = allocate(self.arrays.size, huge_pages=True)
        arrays = self.arrays.views(memory)
        for patch in self._patches:
            name = patch.module.name
            for role, matrix in self._matrices(patch).items():
                fill_panels(arrays[name, role].view(self._dtype(patch)), matrix)
            for role, values in zip(
                ("scale", "shift"), patch.scale_and_shift(checkpoint), strict=True
            ):
                if values is not None:
                    arrays[name, role][:] = own_rows(values, self._own(patch))
        return memory

    def bind(self, memory: Array) -> _native.Adapter:
        arrays, patches = self.arrays.views(memory), []
        for patch in self._patches:
            name, format = patch.module.name, _native.Format[self._dtype(patch)]
            weights = {
                role: _native.Weights(format, m.shape[1], len(m), arrays[name, role], None, None)
                for role, m in self._matrices(patch).items()
            }
            patches.append(
                _native.Patch(
                    _module_id(self._own(patch), self._weights.index_of[patch.traced_name]),
                    weights.get("weight"),
                    weights.get("down"),
                    weights.get("up"),
                    arrays.get((name, "scale")),
                    arrays.get((name, "shift")),
                )
            )
        return _native.Adapter(patches)

    def _own(self, patch: Patch) -> Module:
        return self._shards[patch.module.name]

    def _matrices(self, patch: Patch) -> dict[str, Array]:
        return patch.matrices(self._own(patch))

    def _dtype(self, patch: Patch) -> str:
        return "float32" if self._weights.plan[patch.traced_name] == "float32" else "bfloat16"


def _module_id(module: Module, index: int) -> _native.ModuleId:
    width = module.channels
    if isinstance(module, Embed):
        return _native.ModuleId(index, Kind.embed, module.weight.shape[0], width, 0)
    kind = Kind.linear if isinstance(module, Linear) else Kind.norm
    expert = module.index if isinstance(module, Expert) else 0
    return _native.ModuleId(index, kind, module.weight.shape[-1], width, expert)
