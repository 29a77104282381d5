"""Random matrices in every stored format."""

import numpy as np
import torch

from warmline.backends.torch.quantized import QuantizedMatrix
from warmline.backends.torch.stored_formats import code_table, split_fields
from warmline.weights.formats.ggml import GGML_FORMATS
from warmline.weights.formats.grouped import GroupedFormat, grouped_fp8, grouped_integers

FORMATS = {
    format.name: format
    for format in (
        *GGML_FORMATS.values(),
        grouped_integers(2, 32, True, "float16"),
        grouped_integers(3, 32, True, "float16"),
        grouped_integers(4, 128, True, "float16"),
        grouped_integers(4, 32, False, "bfloat16"),
        grouped_integers(8, 96, True, "float32"),
        grouped_fp8(128),
    )
}


def random_rows(format, rows, inputs, extreme=False):
    """Rows of bytes whose weights are all below 100 in size.

    In an extreme block most bytes are alike, and stand for the largest or the smallest codes.
    """
    random, blocks = np.random.default_rng(0), rows * inputs // format.block_inputs

    def draw(end, width):
        noise = random.integers(end, size=(blocks, width), dtype=np.uint8)
        if not extreme:
            return noise
        flat = random.choice(np.array([0, 255, 127, 128, 119], np.uint8), (blocks, 1)) & end - 1
        return np.where(random.random(noise.shape) < 0.9, flat, noise)

    if isinstance(format, GroupedFormat):
        codes = draw(2**format.bits, format.block_inputs)
        codes = codes & 0xEF if format.is_fp8 else codes  # which leaves out NaN
        scales = random.integers(-100, 100, (blocks, 1)) / 512
        zeros = random.integers(2**format.bits + 1, size=(blocks, 1))
        found = format.encode(codes, scales, zeros if format.has_zero_points else None)
        return found.reshape(rows, -1)
    found = np.empty((0, format.block_bytes), np.uint8)
    while len(found) < blocks:
        drawn = draw(256, format.block_bytes)
        with np.errstate(all="ignore"):
            sizes = abs(format.decode(drawn)).max(1)
        # Codes for zero would hide a scale of any size.
        found = np.concatenate([found, drawn[(sizes < 100) & (sizes > 1e-6 if extreme else True)]])
    return found[:blocks].reshape(rows, -1)


def as_matrix(format, rows, experts=1, order=None, device="cpu"):
    fields = split_fields(format, torch.tensor(rows, device=device))
    fields = fields.map(lambda field: field.unflatten(0, (experts, -1)).contiguous())
    return QuantizedMatrix(fields, code_table(format).to(device), order)
