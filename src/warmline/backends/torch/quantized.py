"""Matrices that stay quantised on the device, in one form that serves every stored format:

    weight = sign * scale * subscale * (table[code] - zero) + offset * suboffset

A format has only some of these fields. Each has its own group size, which is the row's length
over the field's. In the IQ formats, a code stands for a vector of 4 or 8 weights.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Fields(NamedTuple):
    """Each is [row][group], or in a QuantizedMatrix [expert][row][group]."""

    codes: Tensor  # bytes that hold a little-endian stream of codes; none spans three
    scales: Tensor
    subscales: Tensor | None = None
    offsets: Tensor | None = None
    suboffsets: Tensor | None = None
    zeros: Tensor | None = None
    signs: Tensor | None = None  # a bit for each weight, set if it is negated

    def map(self, change: Callable[[Tensor], Tensor]) -> "Fields":
        optional = (None if field is None else change(field) for field in self[2:])
        return Fields(change(self.codes), change(self.scales), *optional)


class QuantizedMatrix(NamedTuple):
    fields: Fields
    table: Tensor  # float32 [code][weight]
    order: Tensor | None = None  # for act-order, [expert][column]: the input that it multiplies

    @property
    def bits(self) -> int:
        return len(self.table).bit_length() - 1

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, outputs, row_bytes = self.fields.codes.shape
        return experts, outputs, row_bytes * 8 // self.bits * self.table.shape[1]

    def decode(self, expert: int, rows: slice | Tensor = slice(None)) -> Tensor:
        """As float32, with the columns in the inputs' order."""
        own = self.fields.map(lambda field: field[expert, rows])
        values = self.table[unpack(own.codes, self.bits)].flatten(1)

        def spread(field: Tensor | None, absent: float) -> Tensor | float:
            if field is None:
                return absent
            return field.float().repeat_interleave(values.shape[1] // field.shape[1], 1)

        values = (values - spread(own.zeros, 0)) * (
            spread(own.scales, 1) * spread(own.subscales, 1)
        )
        if own.signs is not None:
            values *= 1 - 2 * unpack(own.signs, 1)
        if own.offsets is not None:
            values += spread(own.offsets, 0) * spread(own.suboffsets, 1)
        if self.order is None:
            return values
        return torch.empty_like(values).index_copy(1, self.order[expert].long(), values)


def unpack(packed: Tensor, bits: int) -> Tensor:
    """Cuts each row of bytes, a little-endian stream, into numbers of `bits` each."""
    first_bits = torch.arange(packed.shape[1] * 8 // bits, device=packed.device) * bits
    numbers = packed[:, first_bits // 8].int()
    if 8 % bits:
        numbers |= packed[:, (first_bits + bits - 1) // 8].int() << 8
    return numbers >> (first_bits % 8).int() & 2**bits - 1


def pack(numbers: Tensor, bits: int) -> Tensor:
    if bits == 4:  # the common case, many times quicker
        return numbers[:, ::2] | numbers[:, 1::2] << 4
    places = torch.arange(max(bits, 8), dtype=torch.uint8, device=numbers.device)
    stream = (numbers[..., None] >> places[:bits] & 1).reshape(len(numbers), -1, 8)
    return (stream << places[:8]).sum(2, dtype=torch.uint8)
