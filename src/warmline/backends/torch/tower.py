"""A vision tower on the torch backend, run one op at a time so that it can pause after any."""

from collections.abc import Iterator, Sequence
from types import ModuleType

import torch
from torch import Tensor

from warmline.backends.arena import Array
from warmline.backends.torch.adapters import AdapterBank
from warmline.backends.torch.batch import Rows
from warmline.backends.torch.interpreter import Interpreter
from warmline.backends.torch.weights import load_weights
from warmline.backends.tower import merge_patches
from warmline.program.ops import MergePatches, TileInput, WindowAttention
from warmline.program.vision import Tile
from warmline.weights.network import Network


class TorchTower:
    def __init__(self, network: Network, bank: AdapterBank, kernels: ModuleType) -> None:
        (self._program,), self._device = network.programs, bank.directory.device
        weights = load_weights(network, self._device)
        self._interpreter = Interpreter(self._program, weights, {}, bank, kernels)

    def __call__(self, tile: Tile) -> Iterator[Array | None]:
        values: dict[int, Tensor] = {}
        rows, windows = self._rows([tile.patches]), self._rows(tile.windows)
        for op in self._program.ops:
            if isinstance(op, TileInput):
                values[op.output.source] = torch.tensor(tile.inputs[op.name], device=self._device)
            elif isinstance(op, MergePatches):
                values[op.output.source] = merge_patches(op, values[op.inputs[0].source])
                rows = self._rows([tile.patches // op.count])
            else:
                own = windows if isinstance(op, WindowAttention) else rows
                self._interpreter.run([op], values, own, "nothing")
                yield None
        yield values[self._program.result.source].float().cpu().numpy()

    def _rows(self, lengths: Sequence[int]) -> Rows:
        """A tower's ops read only how many rows each sequence has."""
        counts = torch.tensor(lengths, device=self._device)
        zeros = torch.zeros(sum(lengths), device=self._device)
        return Rows(counts, counts, counts, counts, zeros, zeros, zeros, zeros, zeros, zeros)
