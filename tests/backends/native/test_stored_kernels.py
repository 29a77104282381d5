"""Kernels for stored formats, against each format's reference decoder and against each other."""

from array import array

import numpy as np
import pytest

from warmline.backends.native import _native
from warmline.backends.native._native import Linear, Replay, RowOp, Stage, Weights
from warmline.backends.native.stored_formats import native_format
from warmline.engine.step import Entry, Step
from warmline.weights.formats.ggml import GGML_FORMATS
from warmline.weights.formats.grouped import GroupedFormat, grouped_fp8, grouped_integers

FORMATS = [
    *GGML_FORMATS.values(),
    grouped_integers(2, 32, True, "float16"),
    grouped_integers(3, 64, False, "float16"),
    grouped_integers(4, 16, True, "float16"),
    grouped_integers(4, 32, False, "bfloat16"),
    grouped_integers(4, 128, True, "float16"),
    grouped_integers(4, 128, False, "float16"),
    grouped_integers(5, 32, False, "float32"),
    grouped_integers(6, 32, False, "float32"),
    grouped_integers(8, 96, True, "float32"),
    grouped_integers(8, 768, False, "bfloat16"),
    grouped_fp8(128),
]
OUTPUTS = 5 * 16 + 3
each_format = pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)


def width_for(format):
    """Where its blocks allow, the last superblock is short."""
    return next(n for n in (608, 576, 640, 768) if n % format.block_inputs == 0)


def random_blocks(format, count, random, extreme=False):
    """Weights are below 100. In extreme blocks most bytes are the same, all ones or all zeros."""

    def draw(*shape):
        noise = random.integers(256, size=shape, dtype=np.uint8)
        flat = random.choice(np.array([0, 255, 127, 128, 119], np.uint8), (shape[0], 1))
        return np.where(random.random(shape) < 0.9, flat, noise) if extreme else noise

    if isinstance(format, GroupedFormat):
        codes = draw(count, format.block_inputs) >> 8 - format.bits
        codes = codes & 0xF7 if format.is_fp8 else codes  # which leaves out NaN
        zeros = random.integers(2**format.bits + 1, size=(count, 1))
        scales = random.integers(-100, 100, (count, 1)) / 512
        return format.encode(codes, scales, zeros if format.has_zero_points else None)
    found = np.empty((0, format.block_bytes), np.uint8)
    while len(found) < count:
        drawn = draw(count, format.block_bytes)
        with np.errstate(all="ignore"):
            sizes = abs(format.decode(drawn)).max(axis=1)
        found = np.concatenate([found, drawn[(sizes < 100) & (sizes > 1e-6)]])
    return found[:count]


def random_rows(format, extreme=False):
    count = OUTPUTS * width_for(format) // format.block_inputs
    return random_blocks(format, count, np.random.default_rng(0), extreme).reshape(OUTPUTS, -1)


def repacked(replay, format, rows, bias=None):
    native, inputs = native_format(format), width_for(format)
    panels = np.zeros((-(-len(rows) // 16), native.panel_bytes(inputs)), np.uint8)
    is_finite = replay.repack(native, inputs, rows, panels)
    return Weights(native, inputs, len(rows), panels, bias) if is_finite else None


def step_of(tokens):
    return Step.of([Entry(array("i", tokens), [[0] * len(tokens)], 0, len(tokens))])


def multiply(replay, format, weights, x):
    (rows, inputs), quantized = x.shape, None
    y, step = np.zeros((rows, OUTPUTS), np.float32), step_of([0] * rows)
    if group := native_format(format).activation_group:
        quantized = np.zeros((rows, _native.activation_blocks_bytes(inputs)), np.uint8)
        quantize = RowOp.quantize_blocks(x, inputs, group, None, None, quantized)
        replay.apply(Stage.rows([quantize]), step)
    replay.apply(Stage.linears([Linear(0, weights, x, quantized, y)]), step)
    return y


def whole_activations(rows, inputs):
    """Integers that int8 holds exactly. The first rows are all of one size, to fill 16-bit sums."""
    x = np.random.default_rng(1).integers(-127, 128, (rows, inputs)).astype(np.float32)
    x[0], x[1], x[2] = 127, -127, np.resize([127, -127], inputs)
    x[3:, ::32] = 127
    return x


@each_format
@pytest.mark.parametrize("isa", _native.instruction_sets())
def test_a_lookup_equals_the_reference_decoder(format, isa):
    replay, rows = Replay(isa, 1), random_rows(format)
    y = np.zeros((OUTPUTS, width_for(format)), np.float32)
    lookup = RowOp.embed(0, repacked(replay, format, rows), None, False, y)
    replay.apply(Stage.rows([lookup]), step_of(range(OUTPUTS)))
    assert np.array_equal(y, format.decode(rows))


@each_format
@pytest.mark.parametrize("extreme", [False, True])
def test_products_are_right_and_the_same_bits_for_any_tile_and_instruction_set(format, extreme):
    rows, x = random_rows(format, extreme), whole_activations(101, width_for(format))
    bias, decoded = np.arange(OUTPUTS, dtype=np.float32), format.decode(rows).astype(float)
    portable = Replay("portable", 1)
    weights = repacked(portable, format, rows, bias)
    expected = multiply(portable, format, weights, x)
    rounding = 1e-5 * abs(x) @ abs(decoded).T + 1e-5
    assert (abs(expected - (x @ decoded.T + bias)) <= rounding).all()
    for isa in _native.instruction_sets()[:-1]:
        replay = Replay(isa, 1)
        for count in (*range(1, 14), 16, 17, 33, 101):
            found = multiply(replay, format, weights, x[:count])
            assert np.array_equal(found, expected[:count]), (isa, count)


@pytest.mark.parametrize("format", FORMATS[:10:2], ids=lambda format: format.name)
def test_activations_keep_their_precision_at_any_size_and_faults_show(format):
    replay, rows = Replay(_native.instruction_sets()[0], 1), random_rows(format)
    x = np.random.default_rng(2).normal(size=(5, width_for(format))).astype(np.float32)
    x *= np.array([[1], [1e-9], [1e12], [0], [1]], np.float32)  # the third overflows float16
    x[4, 77] = np.nan
    y = multiply(replay, format, repacked(replay, format, rows), x)
    exact = x[:4] @ format.decode(rows).T.astype(float)
    errors, sizes = (np.linalg.norm(values, axis=1) for values in (y[:4] - exact, exact))
    assert (errors <= 0.02 * sizes).all()
    assert np.isnan(y[4]).all()


@pytest.mark.parametrize(("type_id", "at"), [(2, 0), (3, 2), (12, 2), (14, 208), (16, 0)])
def test_a_scale_that_is_not_finite_is_found_when_repacking(type_id, at):
    format = GGML_FORMATS[type_id]
    rows = random_rows(format)
    rows[-1, format.block_bytes + at :][:2] = (0, 0x7C)
    assert repacked(Replay(_native.instruction_sets()[0], 1), format, rows) is None
