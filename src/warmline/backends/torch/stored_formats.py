"""Rearranges each stored format's blocks, without loss, into the fields of a QuantizedMatrix."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from warmline.backends.torch.quantized import Fields, pack, unpack
from warmline.weights.formats import ggml
from warmline.weights.formats.format import WeightFormat
from warmline.weights.formats.grouped import GroupedFormat

_IQ1_DELTA = 0.125


class _Codebook(NamedTuple):
    """Says how to read the format's table in the `gguf` package."""

    width: int = 1  # weights for each code
    unit: float = 1


def code_table(format: WeightFormat) -> Tensor:
    if isinstance(format, GroupedFormat):
        codes = torch.arange(2**format.bits)[:, None]
        if format.is_fp8:
            return codes.to(torch.uint8).view(torch.float8_e4m3fn).float()
        return codes.float() - (0 if format.has_zero_points else len(codes) // 2)
    values = _GGML[format.name][1]
    if isinstance(values, range):
        return torch.tensor(values, dtype=torch.float32)[:, None]
    table = torch.tensor(ggml.code_table(format), dtype=torch.float32).view(-1, values.width)
    if format.name.startswith("iq1"):  # a code's top bit says which way its vector is shifted
        table = torch.cat([table + _IQ1_DELTA, table - _IQ1_DELTA])
    return table * values.unit


def split_fields(format: WeightFormat, rows: Tensor) -> Fields:
    """From rows of the format's bytes."""
    blocks = rows.reshape(-1, format.block_bytes)
    if isinstance(format, GroupedFormat):
        fields = _grouped(format, blocks)
    else:
        fields = _GGML[format.name][0](blocks)
    return fields.map(lambda field: field.reshape(len(rows), -1))


@cache
def block_bytes_on_device(format: WeightFormat) -> int:
    fields = split_fields(format, torch.zeros((1, format.block_bytes), dtype=torch.uint8))
    return sum(field.nbytes for field in fields if field is not None)


def _planes(data: Tensor, bits: int, run: int) -> Tensor:
    """GGML's packing: a run of bytes holds its first codes in their lowest bits, and so on up."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    return (data.unflatten(1, (-1, 1, run)) >> shifts[:, None] & 2**bits - 1).flatten(1)


def _as(data: Tensor, dtype: torch.dtype = torch.float16) -> Tensor:
    return data.flatten().clone().view(dtype).reshape(len(data), -1)  # the copy aligns it


def _grouped(format: GroupedFormat, blocks: Tensor) -> Fields:
    scale, zero, codes = blocks.tensor_split([4, 6], 1)
    scales = _as(scale, torch.float32).to(getattr(torch, format.scale_dtype))
    zeros = _as(zero, torch.int16).to(torch.int8 if format.bits < 7 else torch.int16)
    return Fields(codes, scales, zeros=zeros if format.has_zero_points else None)


def _q4_0(blocks: Tensor) -> Fields:
    scale, codes = blocks.split([2, 16], 1)
    return Fields(pack(_planes(codes, 4, 16), 4), _as(scale))


def _q5_0(blocks: Tensor) -> Fields:
    scale, high, low = blocks.split([2, 4, 16], 1)
    return Fields(pack(_planes(low, 4, 16) | _planes(high, 1, 1) << 4, 5), _as(scale))


def _with_minimum(split: Callable[[Tensor], Fields], blocks: Tensor) -> Fields:
    """Q4_1 and Q5_1 are Q4_0 and Q5_0 with a minimum after the scale."""
    return split(blocks[:, 2:])._replace(scales=_as(blocks[:, :2]), offsets=_as(blocks[:, 2:4]))


def _q8_0(blocks: Tensor) -> Fields:
    return Fields(blocks[:, 2:] ^ 128, _as(blocks[:, :2]))


def _q2_k(blocks: Tensor) -> Fields:
    pairs, codes, scale, minimum = blocks.split([16, 64, 2, 2], 1)
    return Fields(pack(_planes(codes, 2, 32), 2), _as(scale), pairs & 15, -_as(minimum), pairs >> 4)


def _q3_k(blocks: Tensor) -> Fields:
    high, low, sub_low, sub_high, scale = blocks.split([32, 64, 8, 4, 2], 1)
    codes = _planes(low, 2, 32) | _planes(high, 1, 32) << 2
    subscales = _planes(sub_low, 4, 8) | _planes(sub_high, 2, 4) << 4
    return Fields(pack(codes, 3), _as(scale), subscales.to(torch.int8) - 32)


def _q4_k_or_q5_k(bits: int, blocks: Tensor) -> Fields:
    scale, minimum, a, b, shared, high, low = blocks.split([2, 2, 4, 4, 4, 32 * (bits - 4), 128], 1)
    codes = _planes(low, 4, 32) | (_planes(high, 1, 32) << 4 if bits == 5 else 0)
    # Eight 6-bit numbers of each kind: the last four are spread over the bits that are left.
    subscales = torch.cat([a & 63, shared & 15 | a >> 6 << 4], 1)
    suboffsets = torch.cat([b & 63, shared >> 4 | b >> 6 << 4], 1)
    return Fields(pack(codes, bits), _as(scale), subscales, -_as(minimum), suboffsets)


def _q6_k(blocks: Tensor) -> Fields:
    low, high, subscales, scale = blocks.split([128, 64, 16, 2], 1)
    codes = _planes(low, 4, 64) | _planes(high, 2, 32) << 4
    return Fields(pack(codes, 6), _as(scale), _as(subscales, torch.int8))


def _iq4_xs(blocks: Tensor) -> Fields:
    scale, sub_high, sub_low, codes = blocks.split([2, 2, 4, 128], 1)
    subscales = _planes(sub_low, 4, 1) | _planes(sub_high, 2, 1) << 4
    return Fields(pack(_planes(codes, 4, 16), 4), _as(scale), subscales.to(torch.int8) - 32)


def _mxfp4(blocks: Tensor) -> Fields:
    """GGML's table of FP4 values is doubled, so the scales are halved, here and in NVFP4."""
    scales = (blocks[:, :1].double() - 128).exp2().bfloat16()  # which holds every such power of 2
    return Fields(pack(_planes(blocks[:, 1:], 4, 16), 4), scales)


def _nvfp4(blocks: Tensor) -> Fields:
    scales = _as(blocks[:, :4] & 127, torch.float8_e4m3fn).half().nan_to_num() / 2
    return Fields(pack(_planes(blocks[:, 4:], 4, 8), 4), scales)


def _tq1_0(blocks: Tensor) -> Fields:
    """A byte is a fraction of 256, whose digits in base 3 are the codes."""
    *runs, scale = blocks.split([32, 16, 4, 2], 1)
    places = [
        run * 3**i for run, digits in zip(runs, (5, 5, 4), strict=True) for i in range(digits)
    ]
    return Fields(pack(torch.cat(places, 1).int() * 3 >> 8, 2), _as(scale))


def _tq2_0(blocks: Tensor) -> Fields:
    return Fields(pack(_planes(blocks[:, :64], 2, 32), 2), _as(blocks[:, 64:]))


def _iq(
    bits: int, codes: Tensor, scale: Tensor, steps: Tensor, signs: Tensor | None = None
) -> Fields:
    """In each IQ format below 4 bits, the subscales are the odd numbers."""
    return Fields(pack(codes, bits), _as(scale), (2 * steps + 1).to(torch.uint8), signs=signs)


def _with_parity(signs: Tensor) -> Tensor:
    """Seven signs are stored for eight weights, of which an even number are negative."""
    signs = signs.to(torch.uint8)
    return signs | _planes(signs, 1, 1).view(*signs.shape, 8).sum(2, dtype=torch.uint8) << 7


def _steps_and_signs(words: Tensor) -> tuple[Tensor, Tensor]:
    """Of IQ2_XXS and IQ3_XXS: each word of 32 bits has four sets of 7 signs, then a subscale."""
    each = words.reshape(-1, 4)
    signs = _with_parity(unpack(each, 7)).reshape(len(words), -1)
    return (each[:, 3] >> 4).reshape(len(words), -1), signs


def _iq2_xxs(blocks: Tensor) -> Fields:
    codes, words = blocks[:, 2:].unflatten(1, (8, 2, 4)).unbind(2)
    return _iq(8, codes.flatten(1), blocks[:, :2], *_steps_and_signs(words))


def _iq2_xs(blocks: Tensor) -> Fields:
    scale, words, steps = blocks.split([2, 64, 8], 1)
    signs = _with_parity(words[:, 1::2] >> 1)
    return _iq(9, _as(words, torch.int16), scale, unpack(steps, 4), signs)


def _iq2_s(blocks: Tensor) -> Fields:
    scale, low, signs, high, steps = blocks.split([2, 32, 32, 8, 8], 1)
    return _iq(10, low | unpack(high, 2) << 8, scale, unpack(steps, 4), signs)


def _iq3_xxs(blocks: Tensor) -> Fields:
    scale, codes, words = blocks.split([2, 64, 32], 1)
    return _iq(8, codes, scale, *_steps_and_signs(words))


def _iq3_s(blocks: Tensor) -> Fields:
    scale, low, high, signs, steps = blocks.split([2, 64, 8, 32, 4], 1)
    return _iq(9, low | unpack(high, 1) << 8, scale, unpack(steps, 4), signs)


def _iq1_s(blocks: Tensor) -> Fields:
    scale, low, words = blocks.split([2, 32, 16], 1)
    high, steps = _triples(words)
    is_lowered = (words[:, 1::2] >> 7).int().repeat_interleave(4, 1)
    return _iq(12, low | high << 8 | is_lowered << 11, scale, steps & 7)


def _iq1_m(blocks: Tensor) -> Fields:
    low, high, words = blocks.split([32, 16, 8], 1)
    steps, scale_nibbles = _triples(words)
    return _iq(12, low | unpack(high, 4) << 8, pack(scale_nibbles, 4), steps)


def _triples(words: Tensor) -> tuple[Tensor, Tensor]:
    """Each word of 16 bits has four numbers of 3 bits, then one of 4."""
    return unpack(words.reshape(-1, 2), 3)[:, :4].reshape(len(words), -1), words[:, 1::2] >> 4


# How to split a block, and what its codes stand for.
_GGML: Mapping[str, tuple[Callable[[Tensor], Fields], range | _Codebook]] = {
    "q4_0": (_q4_0, range(-8, 8)),
    "q4_1": (partial(_with_minimum, _q4_0), range(16)),
    "q5_0": (_q5_0, range(-16, 16)),
    "q5_1": (partial(_with_minimum, _q5_0), range(32)),
    "q8_0": (_q8_0, range(-128, 128)),
    "q2_k": (_q2_k, range(4)),
    "q3_k": (_q3_k, range(-4, 4)),
    "q4_k": (partial(_q4_k_or_q5_k, 4), range(16)),
    "q5_k": (partial(_q4_k_or_q5_k, 5), range(32)),
    "q6_k": (_q6_k, range(-32, 32)),
    "iq1_s": (_iq1_s, _Codebook(8)),
    "iq1_m": (_iq1_m, _Codebook(8)),
    "iq2_xxs": (_iq2_xxs, _Codebook(8, 1 / 8)),
    "iq2_xs": (_iq2_xs, _Codebook(8, 1 / 8)),
    "iq2_s": (_iq2_s, _Codebook(8, 1 / 8)),
    "iq3_xxs": (_iq3_xxs, _Codebook(4, 1 / 4)),
    "iq3_s": (_iq3_s, _Codebook(4)),
    "iq4_nl": (_q4_0, _Codebook()),
    "iq4_xs": (_iq4_xs, _Codebook()),
    "tq1_0": (_tq1_0, range(-1, 3)),
    "tq2_0": (_tq2_0, range(-1, 3)),
    "mxfp4": (_mxfp4, _Codebook()),
    "nvfp4": (_nvfp4, _Codebook()),
}
