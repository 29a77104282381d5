"""The int8 GEMM against NumPy's integers, on inputs made to strain AVX2's 16-bit sums."""

from array import array

import numpy as np
import pytest
from scipy.linalg import hadamard

from warmline.backends.native import _native
from warmline.backends.native._native import Format, Linear, RowOp, Stage, Weights
from warmline.backends.native.schedule import Section
from warmline.engine.step import Entry, Step
from warmline.program.ops import Add, Op, Value

WIDTH = 512


def step_of(rows):
    return Step.of([Entry(array("i", [0] * rows), [[0] * rows], 0, rows)])


def pack(replay, rows):
    """Returns the panels and scales, and the integers that they hold."""
    panels = np.zeros((len(rows) // 16, WIDTH * 16), np.uint8)
    scales = np.zeros(len(rows), np.float32)
    replay.pack(Format.int8, rows, np.ones(WIDTH, np.float32), panels, scales)
    integers = panels.reshape(-1, WIDTH // 4, 16, 4).transpose(0, 2, 1, 3).reshape(-1, WIDTH)
    return panels, scales, integers.astype(np.int64) - 128


def straining_rows(random):
    """Rows whose rotations are flat, in pairs, in spikes or random, with each sign."""
    index = np.arange(WIDTH)
    shapes = [np.ones(WIDTH), index % 16 < 2, index % 16 < 4, index % 4 < 2, index % 16 == 0]
    shapes += [(-1.0) ** index * (index % 16 < 2), np.zeros(WIDTH)]
    shapes += [random.normal(size=WIDTH) ** power for power in (1, 1, 1, 1, 1, 2, 3, 3, 5)]
    rotated = np.array(shapes, np.float64)
    return (np.concatenate([rotated, -rotated]) @ hadamard(WIDTH)).astype(np.float32)


@pytest.mark.parametrize("isa", _native.instruction_sets())
@pytest.mark.parametrize("rows", [1, 2, 3, 5, 7, 13, 32])
def test_int8_sums_are_exact(isa, rows):
    replay = _native.Replay(isa, 2)
    matrix = straining_rows(np.random.default_rng(rows))
    panels, scales, integers = pack(replay, matrix)
    quantized = np.zeros((rows, _native.quantized_row_bytes(WIDTH)), np.uint8)
    x, y = matrix[:rows], np.zeros((rows, len(matrix)), np.float32)
    ones = np.ones(WIDTH, np.float32)
    weights = Weights(Format.int8, WIDTH, len(matrix), panels, scales, None)

    replay.apply(Stage.rows([RowOp.quantize(x, ones, None, quantized)]), step_of(rows))
    gemm = Stage.linears([Linear(0, weights, x, quantized, y)])
    replay.apply(gemm, step_of(rows))
    refined, has_remainder = y.copy(), quantized[:, 12].astype(bool)
    quantized[:, 12] = 0
    replay.apply(gemm, step_of(rows))

    # Activations are rounded as weights are, and only a weight's scale is divided by the width.
    sums = (integers[:rows] @ integers.T).astype(np.float32)
    assert np.array_equal(y, sums * (scales[:rows, None] * WIDTH) * scales)
    # A flat rotation is one spike, whose remainder leaves only the weights' rounding.
    assert has_remainder[0]
    exact = x.astype(float) @ (integers * scales[:, None] @ hadamard(WIDTH)).T
    errors = [np.abs(found - exact).max(axis=1) for found in (refined, y)]
    assert (errors[0] <= 0.05 * errors[1] + 0.1)[has_remainder].all()
    sizes = np.linalg.norm(matrix, axis=1)
    assert (np.abs(y - x @ matrix.T) <= 0.02 * np.outer(sizes[:rows], sizes) + 1e-9).all()


@pytest.mark.parametrize("isa", _native.instruction_sets())
def test_the_widest_rows_sum_exactly_though_their_correction_wraps(isa):
    """A spike in each Hadamard block rotates to a flat row, whose sum is the largest possible."""
    width, replay = 2**19, _native.Replay(isa, 1)
    spikes, ones = np.zeros((16, width), np.float32), np.ones(width, np.float32)
    spikes[:, ::512] = np.resize([1, -1], (16, 1))
    panels, scales = np.zeros((1, width * 16), np.uint8), np.zeros(16, np.float32)
    replay.pack(Format.int8, spikes, ones, panels, scales)
    x, y = spikes[:2], np.zeros((2, 16), np.float32)
    quantized = np.zeros((2, _native.quantized_row_bytes(width)), np.uint8)
    linear = Linear(0, Weights(Format.int8, width, 16, panels, scales, None), x, quantized, y)
    for stage in (Stage.rows([RowOp.quantize(x, ones, None, quantized)]), Stage.linears([linear])):
        replay.apply(stage, step_of(2))
    assert np.allclose(y, x @ spikes.T, rtol=0.02)


@pytest.mark.parametrize(
    ("first", "is_read_later", "is_overwritten"),
    [(Value(0, 8), False, True), (Value(0, 8), True, False), (Value(1, 8, 4), False, False)],
)
def test_a_sum_overwrites_only_a_whole_input_that_is_spent(first, is_read_later, is_overwritten):
    other, total = Value(2, 8), Value(3, 8)
    ops = [Op((), Value(0, 8)), Op((), Value(1, 16)), Op((), other), Add((first, other), total)]
    buffers = Section(ops, 2, kept=[first] * is_read_later).allocate()
    assert np.shares_memory(buffers[first], buffers[total]) == is_overwritten
    assert not np.shares_memory(buffers[other], buffers[total])


def test_arrays_and_steps_that_do_not_fit_are_refused():
    small, wide = np.zeros((2, 8), np.float32), np.zeros((2, 9), np.float32)
    with pytest.raises(ValueError, match="width"):
        RowOp.add(small, wide, small)
    with pytest.raises(ValueError, match="more rows"):
        _native.Replay("portable", 1).apply(
            Stage.rows([RowOp.add(small, small, small)]), step_of(3)
        )


@pytest.mark.parametrize(
    ("tokens", "blocks", "end", "limit"),
    [
        ([9999], [0], 1, 1),
        ([-1], [0], 1, 1),
        ([1], [10**9], 1, 1),
        ([1], [0], 2, 1),
        ([1], [0], 1, 18),
    ],
)
def test_a_step_cannot_reach_outside_the_backends_memory(llm, tokens, blocks, end, limit):
    backend = llm._loaded.engine.backend
    backend.submit(Step.of([Entry(array("i", tokens), [blocks], 0, end, limit)]))
    with pytest.raises(ValueError, match=r"outside|too few|not among"):
        backend.result()
