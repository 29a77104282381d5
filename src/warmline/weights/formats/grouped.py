"""The formats of pre-quantised safetensors: AWQ, GPTQ, compressed-tensors and block FP8.

Those files keep codes, scales and zero points in separate tensors, each packed in its own way.
A source unpacks a few rows, and `encode` joins them into blocks of one group each:

    scale (float32) | zero point (int16) | codes, as a little-endian stream of `bits` each
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from warmline.weights.formats.format import WeightFormat

_HEADER_BYTES = 6


@dataclass(frozen=True)
class GroupedFormat(WeightFormat):
    """weight = scale * (code - zero point), or scale * code where a code is an FP8 number."""

    bits: int
    has_zero_points: bool  # without them, the zero point is 2 ** (bits - 1)
    scale_dtype: str  # holds every scale exactly, so the kernels may keep them in it
    is_fp8: bool = False

    def has_kernel(self, inputs: int) -> bool:
        return super().has_kernel(inputs) and self.bits in (2, 3, 4, 5, 6, 8)

    def encode(
        self, codes: NDArray[Any], scales: NDArray[Any], zero_points: NDArray[Any] | None = None
    ) -> NDArray[np.uint8]:
        """`codes` is uint8 [row, input]. The others broadcast to [row, group]."""
        return self.encode_packed(pack_codes(codes, self.bits), scales, zero_points)

    def encode_packed(
        self, packed: NDArray[Any], scales: NDArray[Any], zero_points: NDArray[Any] | None = None
    ) -> NDArray[np.uint8]:
        """The same, for rows of codes that are already a stream of `bits` each."""
        groups = packed.reshape(len(packed), -1, self.block_bytes - _HEADER_BYTES)
        blocks = np.empty((*groups.shape[:2], self.block_bytes), np.uint8)
        zero = 2 ** (self.bits - 1) if zero_points is None else zero_points
        blocks[..., :4].view("<f4")[..., 0] = scales
        blocks[..., 4:_HEADER_BYTES].view("<i2")[..., 0] = zero
        blocks[..., _HEADER_BYTES:] = groups
        return blocks.reshape(len(packed), -1)


def grouped_integers(
    bits: int, group_size: int, has_zero_points: bool, scale_dtype: str = "float32"
) -> GroupedFormat:
    """For one scale per row, `group_size` is the row's length."""
    name = f"{'u' if has_zero_points else ''}int{bits}_g{group_size}"
    size = _HEADER_BYTES + group_size * bits // 8
    decode = partial(_decode, bits, size, False)
    return GroupedFormat(name, group_size, size, decode, bits, has_zero_points, scale_dtype)


def grouped_fp8(group_size: int) -> GroupedFormat:
    """E4M3 codes. A scale that several rows share is repeated for each."""
    size = _HEADER_BYTES + group_size
    decode = partial(_decode, 8, size, True)
    return GroupedFormat("fp8", group_size, size, decode, 8, False, "float32", is_fp8=True)


def pack_codes(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    if bits == 8:
        return codes
    if bits == 4:  # the common case, many times quicker
        return np.asarray(codes[..., 0::2] | codes[..., 1::2] << 4, np.uint8)
    stream = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little")
    return np.packbits(stream.reshape(*codes.shape[:-1], -1), axis=-1, bitorder="little")


def unpack_codes(packed: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    if bits == 8:
        return packed
    if bits == 4:
        return np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)
    stream = np.unpackbits(packed, axis=-1, bitorder="little").reshape(*packed.shape[:-1], -1, bits)
    return np.packbits(stream, axis=-1, bitorder="little")[..., 0]


def _decode(bits: int, size: int, is_fp8: bool, rows: NDArray[np.uint8]) -> NDArray[np.float32]:
    blocks = np.ascontiguousarray(rows).reshape(len(rows), -1, size)
    codes = unpack_codes(blocks[..., _HEADER_BYTES:], bits)
    if is_fp8:
        values = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    else:
        values = codes.astype(np.float32) - blocks[..., 4:_HEADER_BYTES].view("<i2")
    values *= blocks[..., :4].view("<f4")
    return np.asarray(values, np.float32).reshape(len(rows), -1)
