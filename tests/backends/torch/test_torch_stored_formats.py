"""Quantised checkpoints on the torch backend, which keeps them quantised."""

import numpy as np
import pytest
import torch

from stored_matrices import FORMATS, as_matrix, random_rows
from warmline.backends.torch import reference_kernels
from warmline.backends.torch.stored_formats import block_bytes_on_device
from warmline.weights.formats.ggml import GGML_FORMATS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_decodes_exactly(name):
    rows = random_rows(FORMATS[name], 20, 768)
    decoded = as_matrix(FORMATS[name], rows, device=DEVICE).decode(0)
    np.testing.assert_array_equal(decoded.cpu(), FORMATS[name].decode(rows))


def test_each_format_stays_near_its_stored_size():
    growth = {f.name: block_bytes_on_device(f) / f.block_bytes for f in GGML_FORMATS.values()}
    assert max(growth.values()) < 1.23
    assert max(growth[name] for name in ("q4_0", "q8_0", "q3_k", "q4_k", "q5_k", "q6_k")) < 1.04


@pytest.mark.parametrize("name", FORMATS)
def test_the_triton_kernel_equals_its_reference(name):
    kernels, format = pytest.importorskip("warmline.backends.torch.kernels"), FORMATS[name]
    torch.manual_seed(0)
    inputs = format.block_inputs * (1 if format.block_inputs == 256 else 3)
    rows = random_rows(format, 2 * 20, inputs)
    orders = torch.rand((2, inputs), device=DEVICE).argsort().int()
    x, chosen = torch.randn((2, 2, inputs), device=DEVICE), orders[:, :2].long().argsort()
    cases = [(x[0], as_matrix(format, rows[:20], device=DEVICE))]
    if name in ("q4_k", "uint4_g128"):
        cases += [
            (x[0].repeat(35, 1), as_matrix(format, rows, 1, orders[:1], DEVICE)),
            (x, as_matrix(format, rows, 2, orders, DEVICE), chosen),
        ]
    for case in cases:
        expected = reference_kernels.quantized_linear(*case)
        torch.testing.assert_close(kernels.quantized_linear(*case), expected, atol=1e-3, rtol=1e-4)
