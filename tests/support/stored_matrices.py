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


def random_rows(format, rows, inputs):
    """Rows of bytes whose weights are all below 100 in size."""
    random, blocks = np.random.default_rng(0), rows * inputs // format.block_inputs
    if isinstance(format, GroupedFormat):
        codes = random.integers(2**format.bits, size=(blocks, format.block_inputs), dtype=np.uint8)
        codes = codes & 0xEF if format.is_fp8 else codes  # which leaves out NaN
        scales = random.integers(-100, 100, (blocks, 1)) / 512
        zeros = random.integers(2**format.bits + 1, size=(blocks, 1))
        found = format.encode(codes, scales, zeros if format.has_zero_points else None)
        return found.reshape(rows, -1)
    found = np.empty((0, format.block_bytes), np.uint8)
    while len(found) < blocks:
        drawn = random.integers(256, size=(blocks, format.block_bytes), dtype=np.uint8)
        with np.errstate(all="ignore"):
            found = np.concatenate([found, drawn[abs(format.decode(drawn)).max(1) < 100]])
    return found[:blocks].reshape(rows, -1)


def as_matrix(format, rows, experts=1, order=None, device="cpu"):
    fields = split_fields(format, torch.tensor(rows, device=device))
    fields = fields.map(lambda field: field.unflatten(0, (experts, -1)).contiguous())
    return QuantizedMatrix(fields, code_table(format).to(device), order)
