"""How each quantiser arranges a matrix's codes, scales and zero points in its tensors."""

import math
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from warmline.errors import LoadError
from warmline.weights.formats.ggml import MXFP4
from warmline.weights.formats.grouped import GroupedFormat, grouped_fp8, unpack_codes
from warmline.weights.sources.safetensors.bit_packing import (
    as_bytes,
    pair_nibbles,
    transposed,
    word_count,
    word_span,
)
from warmline.weights.sources.safetensors.files import FLOAT_TYPES, FileTensor
from warmline.weights.sources.safetensors.quantization_config import Layout, Scheme
from warmline.weights.sources.safetensors.quantized import GroupedMatrix, Parts, QuantizedMatrix

_AWQ_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]


class Gptq(GroupedMatrix):
    """qweight is [input / codes per word, output]; qzeros is [group, output / codes per word]."""

    def find_tensors(self, parts: Parts) -> None:
        bits = self.scheme.bits
        self.codes = parts.get("qweight", ["I32"], (word_count(self.inputs, bits), self.outputs))
        self.zeros = parts.get("qzeros", ["I32"], (self.groups, word_count(self.outputs, bits)))
        self.scales = parts.get("scales", FLOAT_TYPES, (self.groups, self.outputs))
        if self.scheme.has_act_order or "g_idx" in parts.tensors:
            self.g_idx = parts.get("g_idx", ["I32", "I64"], (self.inputs,))
        if bits == 3 and (self.inputs % 32 or self.outputs % 32):
            raise LoadError(f"{self.name} has 3 bits, so both its sizes must be multiples of 32")

    def read_codes(self, start: int, stop: int) -> NDArray[np.uint8]:
        return as_bytes(transposed(self.codes.array()[:, start:stop]))

    def read_scales(self, start: int, stop: int) -> NDArray[np.float32]:
        return self.scales.read(slice(None), slice(start, stop)).T

    def read_zeros(self, zeros: FileTensor, start: int, stop: int) -> NDArray[Any]:
        bits, is_v1 = self.scheme.bits, self.scheme.layout == "gptq"
        span, rows = word_span(start, stop, bits)
        words = zeros.array()[:, span].view(np.uint32)
        # Version 1 stores each zero point less one. Where codes fill words evenly, GPTQModel
        # subtracts from whole words, so a zero point of 0 borrows from its neighbour.
        if is_v1 and bits != 3:
            words = words + np.uint32(0xFFFFFFFF // (2**bits - 1))
        codes = unpack_codes(as_bytes(words), bits)[:, rows].T
        return (codes + 1) % 8 if is_v1 and bits == 3 else codes


class Awq(Gptq):
    """AutoAWQ's GEMM layout. qweight and qzeros both have eight outputs, shuffled, in a word."""

    def find_tensors(self, parts: Parts) -> None:
        words = word_count(self.outputs, 4)
        self.codes = parts.get("qweight", ["I32"], (self.inputs, words))
        self.zeros = parts.get("qzeros", ["I32"], (self.groups, words))
        self.scales = parts.get("scales", FLOAT_TYPES, (self.groups, self.outputs))

    def read_codes(self, start: int, stop: int) -> NDArray[np.uint8]:
        """Pairs neighbouring inputs' nibbles in bytes, a word at a time, and then transposes."""
        span, rows = word_span(start, stop, 4)
        words = self.codes.array()[:, span].view(np.uint32)
        paired = pair_nibbles(words[0::2], words[1::2])
        codes = np.empty((words.shape[1], 8, self.inputs // 2), np.uint8)
        by_nibble = [as_bytes(transposed(half)).reshape(len(codes), -1, 4) for half in paired]
        for output, nibble in enumerate(_AWQ_NIBBLE_OF_OUTPUT):
            codes[:, output] = by_nibble[nibble % 2][..., nibble // 2]
        return codes.reshape(-1, self.inputs // 2)[rows]

    def read_zeros(self, zeros: FileTensor, start: int, stop: int) -> NDArray[Any]:
        span, rows = word_span(start, stop, 4)
        nibbles = unpack_codes(as_bytes(zeros.array()[:, span]), 4).reshape(self.groups, -1, 8)
        return nibbles[..., _AWQ_NIBBLE_OF_OUTPUT].reshape(self.groups, -1)[:, rows].T


class Int8(GroupedMatrix):
    """compressed-tensors' signed bytes, [output, input]. A scale may cover several rows too."""

    def find_tensors(self, parts: Parts) -> None:
        self.codes = parts.get("weight", ["I8"], (self.outputs, self.inputs))
        self.find_scales(parts)

    def find_scales(self, parts: Parts) -> None:
        self.scales = parts.get("weight_scale", FLOAT_TYPES, self.grid)
        zeros, shape = parts.tensors.get("weight_zero_point"), self.grid
        if zeros and zeros.dtype == "I32":  # packed along the outputs
            shape = (word_count(self.outputs, self.scheme.bits), self.groups)
        if zeros or self.scheme.has_zero_points:
            self.zeros = parts.get("weight_zero_point", ["I8", "I32"], shape)
        self.find_g_idx(parts)

    def find_g_idx(self, parts: Parts) -> None:
        if self.scheme.has_act_order or "weight_g_idx" in parts.tensors:
            self.g_idx = parts.get("weight_g_idx", ["I32", "I64"], (self.inputs,))

    @property
    def grid(self) -> tuple[int, int]:
        """The shape of the scales."""
        return math.ceil(self.outputs / (self.scheme.group_rows or self.outputs)), self.groups

    def by_row(self, tensor: FileTensor, start: int, stop: int) -> NDArray[Any]:
        rows = np.arange(start, stop) // (self.scheme.group_rows or self.outputs)
        return tensor.array().reshape(self.grid)[rows]

    def read_codes(self, start: int, stop: int) -> NDArray[np.uint8]:
        return self.codes.array()[start:stop].view(np.uint8) ^ np.uint8(128)

    def read_scales(self, start: int, stop: int) -> NDArray[np.float32]:
        return self.scales.finite(self.by_row(self.scales, start, stop))

    def read_zeros(self, zeros: FileTensor, start: int, stop: int) -> NDArray[Any]:
        bits = self.scheme.bits
        if zeros.dtype == "I8":
            return self.by_row(zeros, start, stop).astype(np.int16) + (1 << bits - 1)
        span, rows = word_span(start, stop, bits)
        return unpack_codes(as_bytes(zeros.array()[span].T), bits)[:, rows].T


class PackedInt(Int8):
    """compressed-tensors' `pack-quantized`: unsigned codes, [output, input / codes per word]."""

    def find_tensors(self, parts: Parts) -> None:
        shape = (self.outputs, word_count(self.inputs, self.scheme.bits))
        self.codes = parts.get("weight_packed", ["I32"], shape)
        self.find_scales(parts)

    def read_codes(self, start: int, stop: int) -> NDArray[np.uint8]:
        return as_bytes(self.codes.array()[start:stop])


class Fp8(Int8):
    """E4M3 weights. DeepSeek's `weight_scale_inv` multiplies them, just as `weight_scale` does."""

    def find_tensors(self, parts: Parts) -> None:
        self.codes = parts.get("weight", ["F8_E4M3"], (self.outputs, self.inputs))
        is_block = (self.scheme.group_rows or 1) > 1 and "weight_scale" not in parts.tensors
        role = (
            "weight_scale_inv"
            if is_block or "weight_scale_inv" in parts.tensors
            else "weight_scale"
        )
        self.scales = parts.get(role, [*FLOAT_TYPES, "F8_E8M0", "U8"], self.grid)
        self.find_g_idx(parts)

    def block_format(self, block_inputs: int) -> GroupedFormat:
        return grouped_fp8(block_inputs)

    def read_codes(self, start: int, stop: int) -> NDArray[np.uint8]:
        codes = self.codes.array()[start:stop].view(np.uint8)
        if codes.max() == 0xFF or codes.view(np.int8).max() == 0x7F:  # E4M3's two NaNs
            raise self.codes.refuse("has values that are not finite")
        return codes

    def read_scales(self, start: int, stop: int) -> NDArray[np.float32]:
        scales = self.by_row(self.scales, start, stop)
        is_exponent = self.scales.dtype == "U8"
        return self.scales.finite(scales.view(ml_dtypes.float8_e8m0fnu) if is_exponent else scales)


class Mxfp4(QuantizedMatrix):
    """FP4 codes, two neighbours in a byte, and a power-of-two scale for each 32."""

    def __init__(self, parts: Parts, scheme: Scheme, outputs: int, inputs: int) -> None:
        super().__init__(parts, scheme, outputs, inputs)
        self.format = MXFP4
        if inputs % 32:
            raise LoadError(f"{self.name} is MXFP4, but its {inputs} inputs are no multiple of 32")
        self.codes = parts.get("weight_packed", ["U8"], (outputs, inputs // 2))
        self.scales = parts.get("weight_scale", ["U8", "F8_E8M0"], (outputs, inputs // 32))

    def blocks(self, start: int, stop: int) -> NDArray[np.uint8]:
        """GGML's block is the exponent, then 16 bytes of which byte i has codes i and i + 16."""
        exponents = self.scales.array()[start:stop].view(np.uint8).ravel()
        if exponents.max() == 0xFF:
            raise self.scales.refuse("has values that are not finite")
        halves = as_bytes(self.codes.array()[start:stop]).view(np.uint64).ravel()
        even, odd = (as_bytes(codes) for codes in pair_nibbles(halves[0::2], halves[1::2]))
        blocks = np.empty(len(exponents), [("exponent", "u1"), ("codes", "V16")])
        blocks["exponent"] = exponents
        blocks["codes"] = (even | odd.astype(np.uint16) << 8).view("V16")
        return blocks.view(np.uint8).reshape(stop - start, -1)


LAYOUTS: Mapping[Layout, type[QuantizedMatrix]] = {
    "gptq": Gptq,
    "gptq_v2": Gptq,
    "awq": Awq,
    "int8": Int8,
    "packed_int": PackedInt,
    "fp8": Fp8,
    "mxfp4": Mxfp4,
}
