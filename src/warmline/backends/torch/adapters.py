"""LoRA adapters on the device, and the table of pointers through which kernels find them."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor

from warmline.engine.step import NO_ADAPTER
from warmline.lora.patch import Expert, Patch, own_rows
from warmline.program.ops import Linear
from warmline.weights.network import Network

# What a step's adapters change: nothing, only the low-rank updates of linears, or more (norms,
# embeddings, whole weights). CUDA graphs are captured for the first two, and serve any adapter.
LoraScope = Literal["nothing", "linears", "more"]


@dataclass(frozen=True)
class DevicePatch:
    """One adapter's change to one module. lora/patch.py describes the fields."""

    weight: Tensor | None = None
    down: Tensor | None = None
    up: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None

    def finish(self, y: Tensor, low: Tensor | None) -> Tensor:
        if low is not None and self.up is not None:
            y = y + low @ self.up.float().T
        y = y if self.scale is None else y * self.scale
        return y if self.shift is None else y + self.shift

    def entry(self) -> list[int]:
        """Its row in the directory: the LoRA rank, then four device addresses, 0 if absent."""
        parts = (self.down, self.up, self.scale, self.shift)
        rank = 0 if self.up is None else self.up.shape[1]
        return [rank, *(0 if part is None else part.data_ptr() for part in parts)]


def _dtype(network: Network, module: str) -> torch.dtype:
    return torch.float32 if network.precision[module] == "float32" else torch.bfloat16


def patch_bytes(patches: list[Patch], network: Network) -> int:
    shards = {module.name: module for module in network.modules}
    return sum(
        matrix.size * _dtype(network, patch.traced_name).itemsize + 4 * own.channels
        for patch, own in ((patch, patch.own_module(shards)) for patch in patches)
        for matrix in patch.matrices(own).values()
    )


class AdapterBank:
    """The adapter in each LoRA slot.

    `directory` is [module][slot][5], for the LoRA kernels. Each expert counts as a module, so from
    an `Experts` module's `index_of`, entry number `expert * slots + slot` is that expert's.
    """

    def __init__(self, network: Network, slots: int, device: torch.device) -> None:
        self._network, self._own = network, {module.name: module for module in network.modules}
        *firsts, count = accumulate((len(m.weights) for m in self._own.values()), initial=0)
        self.index_of, self.slots = dict(zip(self._own, firsts, strict=True)), slots
        self.directory = torch.zeros((count, slots, 5), dtype=torch.int64, device=device)
        self.patches: dict[int, dict[str, DevicePatch]] = {}
        self.in_step: list[int] = []
        self._scopes: dict[int, LoraScope] = {}

    def example(self, module: str) -> Tensor:
        """A tensor whose dtype tells Triton the element type of this module's LoRA matrices."""
        return self.directory.view(_dtype(self._network, module))

    def load(self, slot: int, patches: list[Patch]) -> None:
        residents, device = {}, self.directory.device
        entries = [DevicePatch().entry()] * len(self.directory)
        for patch in patches:
            own = patch.own_module(self._own)
            matrices = {
                role: torch.tensor(matrix, device=device)
                .to(_dtype(self._network, patch.traced_name))
                .contiguous()
                for role, matrix in patch.matrices(own).items()
            }
            vectors = zip(
                ("scale", "shift"), patch.scale_and_shift(self._network.checkpoint), strict=True
            )
            residents[own.name] = DevicePatch(
                **matrices,
                **{
                    r: torch.tensor(own_rows(v, own), dtype=torch.float32, device=device)
                    for r, v in vectors
                    if v is not None
                },
            )
            expert = own.index if isinstance(own, Expert) else 0
            entries[self.index_of[patch.traced_name] + expert] = residents[own.name].entry()
        is_plain = all(isinstance(p.module, Linear) and p.weight is None for p in patches)
        self.patches[slot], self._scopes[slot] = residents, "linears" if is_plain else "more"
        self.directory[:, slot] = torch.tensor(entries)

    def drop(self, slot: int) -> None:
        self.patches.pop(slot, None)

    def begin_step(self, slots: Iterable[int]) -> LoraScope:
        self.in_step = sorted(set(slots) - {NO_ADAPTER})
        scopes = {self._scopes[slot] for slot in self.in_step}
        return "more" if "more" in scopes else "linears" if scopes else "nothing"
