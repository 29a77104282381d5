"""The Triton kernels compile at published models' widths, and fit in each GPU's shared memory.

It needs no GPU, and takes some minutes: pytest -s tests/long/test_triton_widths.py
"""

from functools import partial

import pytest
import torch

from stored_matrices import FORMATS, as_matrix, random_rows
from triton_compiling import SHARED_BYTES, Launches, assert_compile_and_fit
from warmline.backends.torch import kernels
from warmline.backends.torch.batch import Rows
from warmline.backends.torch.weights import Weight
from warmline.program import ops

empty = partial(torch.empty, device="meta")
whole = partial(empty, dtype=torch.int64)
TABLES, IS_LIVE = empty((3, 2, 512), dtype=torch.int32), empty(64, dtype=torch.bool)
ROWS = Rows(whole(2), whole(2), TABLES, *map(whole, [64] * 4), IS_LIVE)
ATTENTION = {  # query heads, KV heads, head size
    "gpt-oss": (64, 8, 64),
    "Phi-3": (32, 32, 96),
    "Llama 3 70B": (64, 8, 128),
    "Gemma 3": (8, 4, 256),
    "Gemma 4's global layers": (16, 1, 512),
}


def op(kind, state, *fields):
    return kind((), ops.Value(0, 1), 0, state, *fields)


def attention(dtype):
    for heads, kv_heads, size in ATTENTION.values():
        own = op(ops.Attention, ops.PagedState(heads=kv_heads, head_size=size, window=None), 0.1)
        cache = empty((9, kv_heads, 2, 16, size), dtype=dtype)
        kernels.paged_attention(own, empty(64, heads * size), cache, ROWS)
    inputs = [empty(64, count * size) for count in (heads, kv_heads, kv_heads)]
    kernels.rope_and_store(own, inputs, empty(64, size), cache, ROWS)
    deepseek = ops.LatentState(heads=1, head_size=512, window=None, rope_size=64)
    queries, cache = (empty(64, 128 * 512), empty(64, 128 * 64)), empty((9, 16, 576), dtype=dtype)
    kernels.latent_attention(op(ops.LatentAttention, deepseek, 0.1), *queries, cache, ROWS)


def recurrence():
    for kind, size, fields in ((ops.DeltaRule, 128, ()), (ops.Mamba2, 64, [(0, 1)])):
        state = ops.RecurrentState(heads=32, head_size=size, window=1, key_size=128)
        inputs = empty(64, 32, 128), empty(64, 32, 128 + size + 2)
        cache = empty(9, 32, 128 * size + 16 * (128 + size + 2))
        kernels.delta_rule(op(kind, state, *fields), *inputs, cache, ROWS)


def dense():
    kernels.norm(empty(64, 8192), empty(8192), None, False, 1e-6)
    int8 = Weight(empty((1, 8192, 28672), dtype=torch.int8), empty(1, 8192))
    for rows in (1, 64):
        kernels.int8_linear(empty((rows, 28672), dtype=torch.bfloat16), int8)
    experts = Weight(empty((128, 768, 2048), dtype=torch.bfloat16))
    kernels.experts(empty(64, 8, 2048), whole(64, 8), experts)
    kernels.exponential_race(empty(64, 262144), whole(64))


def stored_formats():
    x = empty((64, 12288), dtype=torch.bfloat16)
    for name in ("q4_k", "q6_k", "q4_1", "iq2_xs", "mxfp4", "uint4_g128", "fp8"):
        order = torch.arange(12288, dtype=torch.int32)[None] if name == "uint4_g128" else None
        matrix = as_matrix(FORMATS[name], random_rows(FORMATS[name], 1, 12288), order=order)
        fields = matrix.fields.map(lambda field: field.expand(-1, 4096, -1))
        kernels.quantized_linear(x, matrix._replace(fields=fields))
        if name in ("q4_k", "mxfp4"):
            kernels.quantized_linear(x.view(8, 8, -1), matrix._replace(fields=fields), whole(8, 8))


@pytest.mark.parametrize("architecture", SHARED_BYTES)
def test_each_kernel_fits(architecture, monkeypatch, tmp_path):
    monkeypatch.setattr(kernels, "sources", launches := Launches(kernels.sources))
    attention(torch.bfloat16)
    attention(torch.float32)
    recurrence()
    dense()
    stored_formats()
    assert_compile_and_fit(launches.seen.values(), [architecture], tmp_path)
