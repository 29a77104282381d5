"""What is cut up or placed differently when there are many threads, which must change no bits."""

import os
import sys
from array import array
from pathlib import Path

import numpy as np
import pytest

import tiny
from checks import bits, greedy
from warmline import LLM
from warmline.backends.native import _native, placement
from warmline.backends.native._native import Activation, RowOp, Stage
from warmline.engine.step import Entry, Settings, Step
from warmline.program.ops import Linear

ISA = _native.instruction_sets()[0]
VOCABULARY = 21_003  # several slices, the last of them short
GOLDEN = 0x9E3779B97F4A7C15


def mix(x):
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> 31


def expected_token(logits, s):
    order = np.argsort(-logits, kind="stable")
    if not s.temperature:
        return order[0]
    weights = np.exp((logits.astype(float) - logits.max()) / s.temperature)
    kept = order[weights[order] >= s.min_p][: s.top_k or None]
    if s.top_p < 1:
        kept = kept[: 1 + np.searchsorted(weights[kept].cumsum(), s.top_p * weights[kept].sum())]
    key = mix(mix(np.array([s.seed + GOLDEN], np.uint64)) + np.uint64(GOLDEN))
    uniform = ((mix(key + kept.astype(np.uint64) * np.uint64(GOLDEN)) >> 12) + 0.5) * 2.0**-52
    return kept[np.argmin(-np.log1p(-uniform) / weights[kept])]


def sample(replay, logits, settings):
    x = np.zeros((len(logits), 16), np.float32)
    graph = _native.Graph([Stage.rows([RowOp.add(x, x, x)])], [], logits)
    step = Step.of([Entry(array("i", [0]), [], 0, 1, 1, settings=s) for s in settings])
    return [tokens for tokens, *_ in replay.run(graph, step, (None,) * len(settings))]


@pytest.mark.parametrize(("threads", "rows"), [(1, 1), (3, 1), (3, 2), (16, 2)])
def test_a_row_shared_by_threads_gives_the_whole_rows_token(threads, rows):
    replay, random = _native.Replay(ISA, threads), np.random.default_rng(threads)
    filters = [{}, {"top_k": 40}, {"top_k": 9000}, {"top_p": 0.8}, {"min_p": 0.1}]
    filters += [{"top_k": 50, "top_p": 0.9, "min_p": 0.01}, {"temperature": 0}]
    for seed, given in enumerate(filters * 3):
        logits = random.normal(0, 2, (rows, VOCABULARY)).round(1).astype(np.float32)  # with ties
        logits[:, random.integers(VOCABULARY, size=2)] = logits.max()
        settings = Settings(seed, **{"temperature": 0.9} | given)
        found = sample(replay, logits, [settings] * rows)
        assert found == [[expected_token(row, settings)] for row in logits]
    logits[:, -1] = np.nan
    assert sample(replay, logits, [settings] * rows) == [[]] * rows


@pytest.mark.parametrize("group", [32, 256])
def test_a_row_cut_into_columns_keeps_its_bits(group):
    width, results, jobs = 4352, [], []
    gate, up = np.random.default_rng(0).normal(size=(2, 2, width)).astype(np.float32)
    for threads in (1, 16):
        y, blocks = np.zeros_like(gate), np.zeros((2, _native.activation_blocks_bytes(width)), "B")
        activate = RowOp.activate(Activation.silu, gate, up, 1, y)
        quantize = RowOp.quantize_blocks(y, width, group, None, None, blocks)
        stage = Stage.rows([activate, quantize, RowOp.add(y, up, y)])
        replay, step = _native.Replay(ISA, threads), Step.of([Entry(array("i", [0, 0]), [], 0, 2)])
        replay.apply(stage, step)
        results.append(y.tobytes() + blocks.tobytes())
    replay.observe(lambda tasks, _: jobs.append(tasks))
    replay.apply(stage, step)
    assert results[0] == results[1]
    assert jobs == [2 * 9, 2]


def test_many_threads_give_the_bits_of_one(llama):
    prompt, results = np.random.default_rng(0).integers(tiny.VOCABULARY, size=300).tolist(), []
    for threads in (1, 12):
        with LLM(llama, threads=threads, enable_prefix_caching=False) as llm:
            results.append(bits(llm.generate(prompt, greedy(4, logprobs=2))[0]))
    assert results[0] == results[1]


def test_each_node_holds_the_panels_that_its_threads_start_on(llama):
    with LLM(llama, threads=1) as llm:
        backend = llm._loaded.engine.backend
        weights = backend._target.weights
        stage = next(ops for ops in backend._stages() if isinstance(ops[0], Linear))
        parts = list(placement.divide(stage, weights, {0: 3, 2: 1}))
        panels = np.concatenate([weights.weight(op)[0] for op in stage])
    assert np.array_equal(np.concatenate([run for run, _ in parts]), panels)
    assert [node for run, (node,) in parts for _ in run] == [0] * 10 + [2] * 4


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux pins threads")
@pytest.mark.parametrize(("threads", "pinned"), [(2, 0), (3, 2)])
def test_only_an_engine_on_every_core_is_pinned(threads, pinned, llama, monkeypatch):
    if len(processors := sorted(os.sched_getaffinity(0))) < 2:
        pytest.skip("needs two processors")
    nodes = {0: [processors[:1]], 1: [processors[1:2]] * 2}
    monkeypatch.setattr("warmline.backends.native.backend.cores_by_node", lambda: nodes)
    before = set(Path("/proc/self/task").iterdir())
    with LLM(llama, threads=threads) as llm:
        started = set(Path("/proc/self/task").iterdir()) - before
        masks = [os.sched_getaffinity(int(task.name)) for task in started]
        assert masks.count({processors[1]}) == pinned
        assert llm.generate([1, 2], greedy(2))[0].outputs[0].token_ids
