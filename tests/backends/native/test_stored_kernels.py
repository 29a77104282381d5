"""Kernels for stored formats, against each format's reference decoder and against each other."""

from array import array

import numpy as np
import pytest

import stored_matrices
from warmline.backends.native import _native
from warmline.backends.native._native import Linear, Replay, RowOp, Stage, Weights
from warmline.backends.native.stored_formats import native_format
from warmline.engine.step import Entry, Step
from warmline.weights.formats.ggml import GGML_FORMATS
from warmline.weights.formats.grouped import grouped_integers

FORMATS = [
    *stored_matrices.FORMATS.values(),
    grouped_integers(4, 16, True, "float16"),
    grouped_integers(4, 128, False, "float16"),
    grouped_integers(5, 32, False, "float32"),
    grouped_integers(6, 64, False, "float32"),
    grouped_integers(8, 768, False, "bfloat16"),
]
OUTPUTS = 5 * 16 + 3
each_format = pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)


def width_for(format):
    """Where its blocks allow, the last superblock is short."""
    return next(n for n in (608, 576, 640, 768) if n % format.block_inputs == 0)


def random_rows(format, extreme=False):
    return stored_matrices.random_rows(format, OUTPUTS, width_for(format), extreme)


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


def whole_activations(format, rows):
    """Integers that are quantised exactly. The first rows are as large as 16-bit sums allow."""
    x = np.random.default_rng(1).integers(-59, 60, (rows, width_for(format))).astype(np.float32)
    x[:, ::32] = 127
    # With a scale for 256, magnitudes add up to 1,015 at most in each 16. AVX2 sums these together:
    one_lane = [127, 127, 0, 0] * 3 + [127, 125, 0, 0]
    largest = one_lane if native_format(format).activation_group == 256 else [127]
    x[0] = np.resize(largest, x.shape[1])
    x[1], x[2], x[3] = -x[0], np.roll(x[0], 2), x[0] * np.resize([1] * 16 + [-1] * 16, x.shape[1])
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
    rows, x = random_rows(format, extreme), whole_activations(format, 101)
    bias, decoded = np.arange(OUTPUTS, dtype=np.float32), format.decode(rows).astype(float)
    *faster, plainest = _native.instruction_sets()
    reference = Replay(plainest, 1)
    weights = repacked(reference, format, rows, bias)
    expected = multiply(reference, format, weights, x)
    rounding = 1e-5 * abs(x) @ abs(decoded).T + 1e-5
    assert (abs(expected - (x @ decoded.T + bias)) <= rounding).all()
    for isa in faster:
        replay = Replay(isa, 1)
        for count in (*range(1, 14), 16, 17, 33, 101):
            found = multiply(replay, format, weights, x[:count])
            assert np.array_equal(found, expected[:count]), (isa, count)


@pytest.mark.parametrize("format", FORMATS[4:10:3], ids=lambda format: format.name)
def test_narrower_tasks_for_many_threads_give_the_same_bits(format):
    x, isa = whole_activations(format, 200), _native.instruction_sets()[0]
    weights = repacked(Replay(isa, 1), format, random_rows(format))
    alone, *others = (multiply(Replay(isa, threads), format, weights, x) for threads in (1, 2, 5))
    assert all(np.array_equal(alone, other) for other in others)


@pytest.mark.parametrize("format", FORMATS[:10:2], ids=lambda format: format.name)
def test_activations_keep_their_precision_at_any_size_and_faults_show(format):
    replay, rows = Replay(_native.instruction_sets()[0], 1), random_rows(format)
    x = np.random.default_rng(2).normal(size=(6, width_for(format))).astype(np.float32)
    x *= np.array([[1], [1e-9], [1e12], [0], [1], [1]], np.float32)  # the third overflows float16
    x[4], x[5, 77] = np.sign(x[4]), np.nan  # a flat row is scaled to keep its sums in 16 bits
    y = multiply(replay, format, repacked(replay, format, rows), x)
    exact = x[:5] @ format.decode(rows).T.astype(float)
    errors, sizes = (np.linalg.norm(values, axis=1) for values in (y[:5] - exact, exact))
    assert (errors <= 0.02 * sizes).all()
    assert np.isnan(y[5]).all()


@pytest.mark.parametrize(("type_id", "at"), [(2, 0), (3, 2), (12, 2), (14, 208), (16, 0)])
def test_a_scale_that_is_not_finite_is_found_when_repacking(type_id, at):
    format = GGML_FORMATS[type_id]
    rows = random_rows(format)
    rows[-1, format.block_bytes + at :][:2] = (0, 0x7C)
    assert repacked(Replay(_native.instruction_sets()[0], 1), format, rows) is None
