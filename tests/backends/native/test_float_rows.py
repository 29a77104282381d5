"""A checkpoint's floats are read where they lie, in their own dtype."""

import numpy as np
import pytest

from warmline.backends.native import _native
from warmline.backends.native.packing import _exported

REPLAY = _native.Replay(_native.instruction_sets()[0], 2)


def packed(rows, format):
    width = _native.padded_width(rows.shape[1]) * (8 if format == _native.Format.int4 else 16)
    panels = np.zeros((-(-len(rows) // 16), width), np.uint8)
    scales, factors = np.zeros(16 * len(panels), "f"), np.ones(rows.shape[1], "f")
    return REPLAY.pack(format, _exported(rows), factors, panels, scales), panels, scales


@pytest.mark.parametrize("format", [_native.Format.int4, _native.Format.int8])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_halves_pack_as_their_float32_values_do(dtype, format):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        rows = every[np.abs(every.astype("f")) < 1e5][: 370 * 97].reshape(370, 97)
    rows = np.frombuffer(b"\0" + rows.tobytes(), dtype, offset=1).reshape(rows.shape)  # unaligned
    whole_panels = np.pad(rows.astype("f"), ((0, 14), (0, 0)))
    for found, expected in zip(packed(rows, format), packed(whole_panels, format), strict=True):
        assert np.array_equal(found, expected)
    sums = np.ones((3, 97), "f")
    assert REPLAY.column_squares(_exported(rows), sums)
    np.testing.assert_allclose(sums.sum(axis=0), np.square(rows.astype(float)).sum(axis=0), 1e-5)


@pytest.mark.parametrize("fault", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_value_that_is_not_finite_is_found(dtype, fault):
    rows = np.ones((20, 35), dtype)
    rows[-1, -1] = fault
    assert not packed(rows, _native.Format.int4)[0]
    assert not REPLAY.column_squares(_exported(rows), np.zeros(35, "f"))
