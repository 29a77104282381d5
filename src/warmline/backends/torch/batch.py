"""A step's inputs on the device, in static tensors that CUDA graphs can be replayed on."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmline.backends.torch.images import PlacedRows
from warmline.engine.step import BLOCK_TOKENS, NO_ADAPTER, Ragged, Step
from warmline.program.ops import CacheGroup

MAX_SAMPLES = 65  # per sequence and round: one for each draft token, and one more

_INTEGERS = (
    "start",
    "end",
    "known",
    "drafts",
    "limit",
    "slot",
    "seed",
    "top_k",
    "prompt_length",
    "min_length",
    "pooled_from",
    "second_segment",
    "position_offset",
)
_FLOATS = (
    "temperature",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


def bucket(count: int, most: int) -> int:
    """Pads a row count to a power of two, since a CUDA graph is captured for each batch size."""
    return min(most, 1 << max(count - 1, 0).bit_length())


def buckets(most: int) -> list[int]:
    return sorted({bucket(1 << power, most) for power in range(most.bit_length() + 1)})


def locate_rows(counts: Tensor, places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Locates rows in a ragged batch, where sequence i has `counts[i]` consecutive rows.

    Returns each row's sequence, its index within it, and whether it is real (not padding).
    """
    ends = counts.cumsum(0)
    sequence = torch.searchsorted(ends, places, right=True).clamp(max=len(counts) - 1)
    is_live = places < ends[-1]
    return sequence, (places - (ends - counts)[sequence]) * is_live, is_live


class Batch:
    """Per-sequence state, as one vector per field. `known` is the length without draft tokens."""

    def __init__(
        self, sequences: int, rows: int, positions: int, vocabulary: int, device: torch.device
    ) -> None:
        def zeros(*shape: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        self._integers = zeros(len(_INTEGERS), sequences, dtype=torch.int64)
        self._floats = zeros(len(_FLOATS), sequences, dtype=torch.float32)
        self.columns = dict(zip(_INTEGERS + _FLOATS, [*self._integers, *self._floats], strict=True))
        self.tokens = zeros(sequences, positions + MAX_SAMPLES, dtype=torch.int32)
        self.tables = zeros(
            len(CacheGroup), sequences, math.ceil(positions / BLOCK_TOKENS) + 8, dtype=torch.int32
        )
        self.stops = zeros(sequences, vocabulary, dtype=torch.bool)
        self.biases = zeros(sequences, vocabulary, dtype=torch.float32)
        self.masks = zeros(rows, math.ceil(vocabulary / 8), dtype=torch.uint8)  # per sample
        self.is_masked = zeros(rows, dtype=torch.bool)
        self.placed: PlacedRows | None = None

    def __getitem__(self, name: str) -> Tensor:
        return self.columns[name]

    def load(self, step: Step, samples: NDArray[Any]) -> None:
        """`samples` is how many tokens each sequence samples in the first round."""
        given = {
            "start": step.starts,
            "end": step.ends,
            "drafts": step.drafts,
            "limit": step.limits,
        }
        given |= {"known": step.known, "slot": step.adapter_slots}
        given["position_offset"] = np.array([i.position_offset if i else 0 for i in step.images])
        self.placed = PlacedRows.of(step, self.tokens.device)
        for names, columns in ((_INTEGERS, self._integers), (_FLOATS, self._floats)):
            values = np.zeros(columns.shape, np.float32 if names is _FLOATS else np.int64)
            for row, name in zip(values, names, strict=True):
                row[: len(step.starts)] = (
                    given[name] if name in given else step.settings[name]
                ).astype(row.dtype)
            _send(values, columns)
        self._load_tokens(step)
        for ragged, table in zip(step.block_tables, self.tables, strict=True):
            _send(_padded(ragged), table)
        self._scatter(self.stops, step.stop_tokens, np.ones(len(step.stop_tokens.values), np.bool_))
        self._scatter(self.biases, step.bias_tokens, step.biases.values)
        self.is_masked.zero_()
        firsts = np.cumsum(samples) - samples
        for index, masks in enumerate(
            np.split(step.masks.values, np.cumsum(step.masks.lengths)[:-1])
        ):
            if len(masks):
                rows = slice(firsts[index], firsts[index] + samples[index])
                _send(
                    masks.reshape(step.drafts[index] + 1, -1)[
                        : samples[index], : self.masks.shape[1]
                    ],
                    self.masks[rows],
                )
                self.is_masked[rows] = True

    def sample_counts(self) -> Tensor:
        return (
            torch.minimum(self["end"] - self["known"] + 1, self["limit"])
            * (self["end"] >= self["known"])
            * (self["end"] > self["start"])
        )

    def rows(self, count: int) -> "Rows":
        counts = self["end"] - self["start"]
        sequence, index, is_live = locate_rows(counts, torch.arange(count, device=counts.device))
        position = (self["start"][sequence] + index) * is_live
        slot = torch.where(is_live, self["slot"][sequence], NO_ADAPTER)
        token = self.tokens[sequence, position] * is_live
        token_type = (position >= self["second_segment"][sequence]).long()
        by_sequence = (self["start"], counts, self.tables, self["pooled_from"])
        offsets = self["position_offset"]
        return Rows(*by_sequence, sequence, position, token, token_type, slot, is_live, offsets)

    def placed_rows(self, count: int) -> "Rows":
        """The same, with any image tokens in their places."""
        rows, placed = self.rows(count), self.placed
        if placed is None:
            return rows
        return replace(
            rows, token=rows.token.index_copy(0, placed.rows, placed.tokens), placed=placed
        )

    def _load_tokens(self, step: Step) -> None:
        """Earlier positions keep other sequences' tokens, which only penalties would count."""
        lengths, device = step.tokens.lengths, self.tokens.device
        firsts = np.arange(len(lengths)) * self.tokens.shape[1] + step.first_positions
        where = np.repeat(firsts - (np.cumsum(lengths) - lengths), lengths) + np.arange(
            lengths.sum()
        )
        values = torch.tensor(step.tokens.values, device=device)
        self.tokens.view(-1)[torch.tensor(where, device=device)] = values

    def _scatter(self, dense: Tensor, tokens: Ragged, values: NDArray[Any]) -> None:
        dense[: len(tokens.lengths)] = 0
        if len(values):
            sequences = np.repeat(np.arange(len(tokens.lengths)), tokens.lengths)
            where = torch.tensor(sequences * dense.shape[1] + tokens.values, device=dense.device)
            dense.view(-1)[where] = torch.tensor(values, device=dense.device)


@dataclass(frozen=True)
class Rows:
    """One forward pass's tokens. Padding comes last, has no adapter, and writes the spare block."""

    starts: Tensor  # per sequence, as are the next three; the rest are per row
    counts: Tensor
    tables: Tensor  # block tables, by KV cache group
    pooled_from: Tensor
    sequence: Tensor
    position: Tensor
    token: Tensor
    token_type: Tensor
    slot: Tensor
    is_live: Tensor
    position_offsets: Tensor | None = None  # per sequence, for M-RoPE
    placed: PlacedRows | None = None

    def axes(self) -> Tensor:
        """Each row's three positions for M-RoPE."""
        assert self.position_offsets is not None
        axes = (self.position + self.position_offsets[self.sequence])[:, None].expand(-1, 3)
        return axes.index_copy(0, self.placed.rows, self.placed.axes) if self.placed else axes

    def blocks(self, cache: Tensor, group: CacheGroup, position: Tensor) -> Tensor:
        """Per row, the block that holds this position of its sequence, or else the spare block."""
        index = (position // BLOCK_TOKENS).clamp(0, self.tables.shape[2] - 1)
        found = self.tables[group][self.sequence, index]
        return torch.where(self.is_live & (position >= 0), found, len(cache) - 1).long()


def _padded(ragged: Ragged) -> NDArray[Any]:
    is_there = np.arange(ragged.lengths.max()) < ragged.lengths[:, None]
    values = np.zeros(is_there.shape, ragged.values.dtype)
    values[is_there] = ragged.values
    return values


def _send(values: NDArray[Any], to: Tensor) -> None:
    to[: len(values), : values.shape[1]].copy_(
        torch.from_numpy(np.ascontiguousarray(values)), non_blocking=True
    )
