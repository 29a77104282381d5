"""Finds each of a program's tensors among a GGUF's, by its architecture's table."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmline.errors import LoadError
from warmline.models.family import Config
from warmline.program.ops import Tensor
from warmline.weights.formats.format import WeightFormat
from warmline.weights.fused import Unfuser
from warmline.weights.sources.gguf.architecture import Order, Stored, Table
from warmline.weights.sources.gguf.file import GGUFTensor

# The converter may store projections that read one input as one tensor, with their rows in turn.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
_NUMBERED = re.compile(r"(.+?)\.(\d+)\.(.+)")  # around the number of a layer or an expert


class Address(NamedTuple):
    """Where one of transformers' tensors would be in a GGUF."""

    entry: Stored
    choices: list[list[str]]  # each is the GGUF tensors that would together hold it
    expert: int | None  # its index along the first axis, if they hold all of a layer's experts


class Run(NamedTuple):
    """Rows of a GGUF tensor, in its own order, each as long as a row of transformers' tensor."""

    name: str
    format: WeightFormat
    data: NDArray[np.uint8]


@dataclass(frozen=True, eq=False)
class Placement:
    name: str  # transformers'; of tied tensors, the one that is stored
    entry: Stored
    runs: list[Run]  # one after another
    rows: NDArray[Any] | None
    columns: NDArray[Any] | None


def address(table: Table, config: Config, name: str) -> Address | None:
    prefix, expert = "", None
    if found := _NUMBERED.fullmatch(name):
        # An MTP head's layers are stored after the model's.
        first = config.size("num_hidden_layers") if found[1] == "mtp.layers" else 0
        prefix, name = f"blk.{first + int(found[2])}.", found[3]
        if found := _NUMBERED.fullmatch(name):
            name, expert = f"{found[1]}.*.{found[3]}", int(found[2])
    elif name.startswith("mtp."):
        prefix = f"blk.{config.size('num_hidden_layers')}."
    module, dot, role = name.rpartition(".")
    key, suffix = (name, "") if name in table else (module, dot + role)
    if (entry := table.get(key)) is None:
        return None
    entry = Stored(entry) if isinstance(entry, str) else entry
    choices = [[prefix + n + suffix for n in choice.split("+")] for choice in entry.name.split("|")]
    return Address(entry, choices, expert)


class Placer:
    def __init__(
        self,
        stored: Mapping[str, GGUFTensor],
        table: Table,
        config: Config,
        tensors: Iterable[Tensor],
    ) -> None:
        self._table, self._config = table, config

        def has(tensor: Tensor) -> bool:
            at = address(table, config, tensor.name)
            return bool(at and at.choices[0][0] in stored)

        # Early files hold fused matrices as transformers does, and later ones hold their parts.
        self.unfuser = Unfuser(tensors, lambda tensor: has(tensor) or not has(tensor.fused_rows))
        wanted = [
            (t, address(table, config, t.name)) for t in self.unfuser.stored if t.fill is None
        ]
        heights = {n: t.shape[0] for t, at in wanted if at for names in at.choices for n in names}
        self._stored = {part.name: part for t in stored.values() for part in _unfused(t, heights)}
        self._bytes_used = Counter[str]()
        self.placements: dict[str, Placement] = {}
        for tensor, at in wanted:
            self._place(tensor, at)

    def unused(self) -> list[str]:
        """In whole or in part."""
        return [n for n, t in self._stored.items() if self._bytes_used[n] < t.blocks.size]

    def _place(self, tensor: Tensor, at: Address | None) -> None:
        if tensor.name in self.placements:
            return
        names = at and next((c for c in at.choices if all(n in self._stored for n in c)), None)
        if at and names:
            self.placements[tensor.name] = self._placement(tensor, at, names)
        elif tensor.tied_to:
            twin = replace(tensor, name=tensor.tied_to, tied_to=None)
            self._place(twin, address(self._table, self._config, twin.name))
            self.placements[tensor.name] = self.placements[twin.name]
        else:
            known_as = " and ".join(at.choices[0]) if at else tensor.name
            raise LoadError(f"the GGUF lacks the tensor {known_as}, which its metadata calls for")

    def _placement(self, tensor: Tensor, at: Address, names: list[str]) -> Placement:
        stored = [self._stored[name] for name in names]
        try:
            runs = [_run(part, at.expert, tensor) for part in stored]
            height, wanted = sum(len(run.data) for run in runs), tensor.shape[0]
            rows = self._order(at.entry.rows, wanted, height)
            columns = self._order(at.entry.columns, tensor.shape[-1], tensor.shape[-1])
        except (ValueError, IndexError) as error:
            raise LoadError(
                f"the GGUF's {' and '.join(names)} has the shape {list(stored[0].shape)}, but its "
                f"metadata implies {list(tensor.shape)} for {tensor.name}"
            ) from error
        for run in runs:
            self._bytes_used[run.name] += -(-run.data.size * wanted // height)
        return Placement(tensor.name, at.entry, runs, rows, columns)

    def _order(self, order: Order | None, wanted: int, stored: int) -> NDArray[Any] | None:
        """None if nothing moves."""
        if order is None and wanted == stored:
            return None
        if order is None or wanted > stored:
            raise ValueError
        positions = order(self._config, wanted)
        if len(positions) != wanted or positions.max() >= stored:
            raise ValueError
        return None if np.array_equal(positions, np.arange(stored)) else positions


def _run(stored: GGUFTensor, expert: int | None, tensor: Tensor) -> Run:
    """The converter adds and drops axes of length 1, and may fold a vector into a matrix."""
    width = math.prod(tensor.shape[1:])
    if width % stored.format.block_inputs or (width > 1 and stored.shape[-1] != tensor.shape[-1]):
        raise ValueError
    blocks = stored.blocks if expert is None else stored.blocks[expert]
    return Run(stored.name, stored.format, blocks.reshape(-1, stored.format.row_bytes(width)))


def _unfused(stored: GGUFTensor, heights: Mapping[str, int]) -> list[GGUFTensor]:
    """Its parts, if they are what is wanted. `heights` has the rows of each wanted GGUF name."""
    layer, _, module = stored.name.rpartition(".")[0].rpartition(".")
    names = [f"{layer}.{part}.{stored.name.rpartition('.')[2]}" for part in _FUSED.get(module, ())]
    sizes, axis = [heights.get(name, 0) for name in names], max(len(stored.shape) - 2, 0)
    if stored.name in heights or 0 in sizes or sum(sizes) != stored.shape[axis]:
        return [stored]
    parts = np.split(stored.blocks, [*accumulate(sizes)][:-1], axis)
    return [GGUFTensor(name, stored.format, part) for name, part in zip(names, parts, strict=True)]
