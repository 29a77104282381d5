"""Every native op on odd shapes and junk, first as it should be called, then with a wrong argument.

Each array touches a page that can't be read, so a stray access ends the process. Scratch memory is
left to tests/long/under_sanitizers.sh.
"""

import ctypes
import math
import mmap
import os
import random
from array import array
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from stored_matrices import FORMATS
from warmline.backends.native import _native as native
from warmline.backends.native._native import Format, Kind, RowOp, Stage
from warmline.backends.native.stored_formats import native_format
from warmline.engine.step import Entry, Settings, Step

SEEDS = int(os.environ.get("WARMLINE_BOUNDS_SEEDS", "12"))
BLOCKS, VOCABULARY = 24, 37
FLOATS = (Format.bfloat16, Format.float16, Format.float32)
protect = ctypes.CDLL(None).mprotect


def fenced(size, at_end):
    page, inside = mmap.PAGESIZE, size + -size % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
    for fence in (0, page + inside):
        assert protect(ctypes.c_void_p(memory.ctypes.data + fence), ctypes.c_size_t(page), 0) == 0
    return memory[page + (inside - size) * at_end :][:size]


class Arguments:
    """Draws one call's arguments. The one that is drawn at turn `wrong` is spoiled."""

    def __init__(self, seed, wrong=None):
        self.random, self.spoiler = random.Random(seed), random.Random(f"{seed} {wrong}")
        self.choice, self.wrong, self.turns = self.random.choice, wrong, 0
        self.lengths = [self.choice([1, 1, 2, 7, 13, 50]) for _ in range(self.choice([1, 3]))]
        self.rows, self.patches = sum(self.lengths), []

    def is_wrong(self):
        self.turns += 1
        return self.turns - 1 == self.wrong

    def size(self):
        return self.choice([1, 2, 3, 15, 16, 17, 31, 48, 63, 64, 65, 130])

    def number(self, n):
        if not self.is_wrong():
            return n
        if isinstance(n, float):
            return self.spoiler.choice([0.0, -1.0, 1e-38, 3e38, math.inf, math.nan])
        return self.spoiler.choice([n - 1, n + 1, 2 * n, 0, -1, 2**31 - 1, -(2**31)])

    def array(self, rows, width, dtype=np.float32):
        if self.is_wrong():
            shapes = [(rows - 1, width), (1, width), (rows, width - 1), (rows, width + 1)]
            shapes += [(rows, width // 2), (rows, 2 * width), (rows, width - width % 8 + 8), None]
            if not (shape := self.spoiler.choice(shapes)):
                return None
            rows, width = shape
        values = fenced(rows * width * np.dtype(dtype).itemsize, self.choice([1, 1, 1, 0]))
        junk = np.random.default_rng(self.random.getrandbits(32))
        values[:] = np.frombuffer(junk.bytes(values.size), np.uint8)
        values = values.view(dtype).reshape(rows, width)
        if self.choice([1, 1, 0]) and dtype is np.float32:
            values[:] = 2 * junk.normal(size=values.shape)
        return values

    def each(self, width, dtype=np.float32):
        return self.array(self.rows, width, dtype)

    def vector(self, width, is_optional=False):
        return None if is_optional and self.choice([0, 1]) else self.array(1, width)

    def state(self, block_bytes):
        return native.State(
            self.array(BLOCKS, block_bytes, np.uint8), self.number(self.choice(range(3)))
        )

    def weights(self, inputs, outputs, format):
        panels, padded = -(-outputs // 16), native.padded_width(inputs)
        sizes = {Format.int4: padded // 2, Format.int8: padded, Format.float32: 4 * inputs}
        return native.Weights(
            format,
            self.number(inputs),
            self.number(outputs),
            self.array(panels, 16 * sizes.get(format, 2 * inputs), np.uint8),
            None if format in FLOATS else self.vector(16 * panels),
            self.vector(outputs, is_optional=True),
        )

    def patch(self, kind, inputs, outputs):
        """Returns the index of a module, which the adapter patches."""
        rank, order = self.size(), -1 if kind == Kind.embed else 1
        shapes = [(inputs, outputs)[::order], (inputs, rank)[::order], (rank, outputs)]
        parts = [self.weights(*shape, self.choice(FLOATS)) for shape in shapes]
        target = native.ModuleId(self.number(len(self.patches)), kind, inputs, outputs, 0)
        self.patches.append(
            native.Patch(target, *parts, self.vector(outputs, True), self.vector(outputs, True))
        )
        return len(self.patches) - 1

    def entry(self, length):
        start, limit = self.choice([1, 15, 120, 300]), self.choice([0, 1, 3])
        drafts = self.choice([0, length - 1])
        ids = [self.random.randrange(VOCABULARY) for _ in range(start + length)]
        # Rows that share a block would race, so each sequence has its own.
        first = self.choice(range(0, BLOCKS - 4, 5)) if len(self.lengths) == 1 else next(self.free)
        blocks = [first + index % 5 for index in range((start + length + limit) // 16 + 1)]
        settings = Settings(7, self.choice([0.0, 0.8]), 0.9, 0.0, self.choice([0, 5]))
        if self.choice([False, True]):  # which decides how many tokens a step carries
            settings = settings._replace(repetition_penalty=1.1, presence_penalty=0.5)
        settings = settings._replace(prompt_length=start + 2, logprobs=3, prompt_logprobs=50)
        mask = b"\x55" * 5 * (drafts + 1) * self.choice([0, 1])
        return Entry(
            array("i", [*ids[1:], self.number(1)]),
            [
                blocks[: max(0, self.number(len(blocks)))],
                [*blocks[:-1], self.number(blocks[-1])],
                blocks,
            ],
            *map(self.number, (start, start + length, limit, start)),
            Settings(7, *map(self.number, settings[1:])),
            [self.number(2)],
            [self.number(3)],
            [self.number(1.0)],
            mask[: max(0, self.number(len(mask)))],
            self.number(drafts),
        )

    def step(self):
        self.free = iter(range(0, BLOCKS, 5))
        return Step.of([self.entry(length) for length in self.lengths], 3, 1e3)


def embed(a, n, k):
    format = a.choice([Format.int8, *FLOATS])
    smoothing = None if format in FLOATS else a.vector(n)
    by, rows = a.choice([("token", VOCABULARY), ("position", 400), ("token_type", 1)])
    module = a.patch(Kind.embed, rows, n)
    return RowOp.embed(module, a.weights(n, rows, format), smoothing, native.EmbedBy[by], a.each(n))


def norm(a, n, k):
    module, centre = a.patch(Kind.norm, n, n), a.choice([False, True])
    x, y = a.each(n * k), a.each(n * k)
    return RowOp.norm(module, x, a.vector(n), a.vector(n, True), centre, a.number(1e-5), y)


def quantize(a, n, k):
    y = a.each(k * native.quantized_row_bytes(n), np.uint8)
    return RowOp.quantize(a.each(n * k), a.array(4, n), a.each(2 * k) if k > 1 else None, y)


def activate(a, n, k):
    kind, times = a.choice(list(native.Activation)), a.choice([None, a.each(1), a.each(n)])
    return RowOp.activate(kind, a.each(n), times, a.number(1.0), a.each(n))


def linears(a, n, k):
    def linear(outputs):
        weights = a.weights(n, outputs, a.choice(list(Format)))
        quantized = a.each(native.quantized_row_bytes(n), np.uint8)
        module = a.patch(Kind.linear, n, outputs)
        return native.Linear(module, weights, a.each(n), quantized, a.each(outputs))

    return Stage.linears([linear(a.size()) for _ in range(k)])


def experts(a, n, k):
    format, outputs, inputs = a.choice(list(Format)), a.size(), a.choice([1, k])
    weights = [a.weights(n, outputs, format) for _ in range(3)]
    quantized = a.each(inputs * native.quantized_row_bytes(n), np.uint8)
    module = a.patch(Kind.linear, n, outputs)
    projection = native.Experts(module, weights, a.each(inputs * n), quantized, a.each(k * outputs))
    return Stage.experts(a.each(2 * k), [projection])


def expert_mlps(a, n, k):
    width, count = a.size(), a.choice([3, 40])

    def projection(inputs, outputs, format, x=None, quantized=None, y=None):
        weights = [a.weights(inputs, outputs, format)] * count
        return native.Experts(a.patch(Kind.linear, inputs, outputs), weights, x, quantized, y)

    x, quantized = a.each(n), a.each(native.quantized_row_bytes(n), np.uint8)
    formats = [a.choice([*FLOATS, Format.int4, Format.int8]) for _ in range(a.choice([2, 3]))]
    first = [projection(n, width, format, x, quantized) for format in formats[1:]]
    down = projection(width, n, formats[0], y=a.each(k * n))
    factors = None if formats[0] in FLOATS else a.array(count, width)
    glu = native.Glu(native.Activation.silu, 1.0, a.number(a.choice([0.0, 7.0][: len(first)])))
    if (route := a.each(2 * k)) is not None:
        route[:] = np.arange(route.size).reshape(route.shape) * 7 % (count + 1)
    return Stage.expert_mlps(route, first, glu, down, factors, None)


def stored_format(a):
    """With a width that it can have."""
    format = a.choice(list(FORMATS.values()))
    return native_format(format), math.lcm(32, format.block_inputs) * a.choice([1, 3, 9]), format


def stored_weights(a, format, inputs, outputs):
    panels = a.array(-(-outputs // 16), format.panel_bytes(inputs), np.uint8)
    bias = a.vector(outputs, is_optional=True)
    return native.Weights(format, a.number(inputs), a.number(outputs), panels, bias)


def stored_linear(a, n, k):
    format, inputs, _ = stored_format(a)
    weights, x = stored_weights(a, format, inputs, n), a.each(inputs)
    quantized = a.each(native.activation_blocks_bytes(inputs), np.uint8)
    return Stage.linears([native.Linear(0, weights, x, quantized, a.each(n))])


def stored_embed(a, n, k):
    format, inputs, _ = stored_format(a)
    table = stored_weights(a, format, inputs, VOCABULARY)
    return RowOp.embed(0, table, None, native.EmbedBy.token, a.each(inputs))


def quantize_blocks(a, n, k):
    group = a.choice([32, 256])
    inputs = group * a.choice([1, 3, 9])
    orders, route = a.choice([None, a.array(4, inputs, np.int32)]), a.each(2 * k)
    x, y = a.each(inputs * k), a.each(k * native.activation_blocks_bytes(inputs), np.uint8)
    return RowOp.quantize_blocks(x, a.number(inputs), a.number(group), orders, route, y)


def attention(a, n, k):
    format, width = a.choice(list(native.CacheFormat)), n * k * a.choice([1, 3])
    numbers = map(a.number, (n, 0.1, a.choice([1, 20, 2**30 - 1]), a.choice([0, 1])))
    cache = a.state(k * native.head_cache_bytes(n, format))
    q, keys, values, y = map(a.each, (width, n * k, n * k, width))
    soft_cap, sinks = a.choice([0.0, 5.0]), a.vector(width // n, True)
    return Stage.attention(q, keys, values, *numbers, cache, format, y, soft_cap, sinks)


def route(a, n, k):
    flags, experts = [a.choice([False, True]) for _ in range(2)], 4 * n + 4
    routing = native.Routing(*flags, 0.0, 1.0, *map(a.number, (4, a.choice([2, 4]), 2)))
    bias, scales = a.vector(experts, True), a.vector(experts, True)
    return RowOp.route(a.each(experts), routing, bias, scales, a.each(2 * k))


def latent_attention(a, n, k):
    format, rope = a.choice(list(native.CacheFormat)), a.size()
    cache = a.state(native.latent_cache_bytes(n, rope, format))
    q, q_rope, latents, keys, y = map(a.each, (n * k, rope * k, n, rope, n * k))
    numbers = map(a.number, (0.1, a.choice([0, 1])))
    return Stage.latent_attention(q, q_rope, latents, keys, *numbers, cache, format, y)


def mamba2(a, n, k):
    size, heads = a.size(), k * a.choice([1, 2])
    x, dt, b, c, y = map(a.each, (size * heads, heads, n * k, n * k, size * heads))
    vectors = [a.vector(heads) for _ in range(3)]
    state = a.state(4 * heads * native.delta_block_floats(n, size))
    return Stage.mamba2(x, dt, *vectors, b, c, *map(a.number, (n, 0.0, 1.0)), state, y)


def convolve(a, n, k):
    taps, recent = a.vector(n * k * a.choice([1, 4, 16])), a.state(n * k * 64)
    bias = a.vector(n * k, is_optional=True)
    return Stage.convolve(a.each(n * k), taps, bias, a.number(n), recent, a.each(n * k))


def delta_rule(a, n, k):
    size, heads = a.size(), k * a.choice([1, 2])
    rows = map(a.each, (n * k, n * k, size * heads, heads, heads))
    state, y = a.state(4 * heads * native.delta_block_floats(n, size)), a.each(size * heads)
    return Stage.delta_rule(*rows, a.vector(heads), a.vector(heads), a.number(n), state, y)


def encoder_attention(a, n, k):
    heads = k * a.choice([1, 2])
    rows, window = map(a.each, (n * heads, n * k, n * k)), a.choice([0, 9, 2**31 - 1])
    shape = (a.number(n), a.number(0.3), a.number(window), a.number(window))
    bias, buckets = a.vector(2 * heads, is_optional=True), [0, a.number(1), 1]
    format = a.choice([*native.CacheFormat])
    return Stage.encoder_attention(*rows, *shape, bias, buckets, format, a.each(n * heads))


def store(a, n):
    return a.array(BLOCKS, a.choice([32, 64]) * n, np.uint8)


OPS = {
    **{f.__name__: f for f in (embed, norm, quantize, activate, route)},
    **{f.__name__: f for f in (linears, experts, attention, convolve, delta_rule)},
    **{f.__name__: f for f in (latent_attention, mamba2, expert_mlps, encoder_attention)},
    "pool": lambda a, n, k: Stage.pool(a.choice([*native.PoolingMode]), a.each(n), a.each(n)),
    **{f.__name__: f for f in (stored_linear, stored_embed, quantize_blocks)},
    "angles": lambda a, n, k: RowOp.angles(a.vector(n), a.number(1.0), a.each(2 * n)),
    "rope": lambda a, n, k: RowOp.rope(
        a.each(k * (2 * n + 1)), a.each(2 * n), a.number(2 * n + 1), k == 2, a.each(k * (2 * n + 1))
    ),
    "add": lambda a, n, k: RowOp.add(a.each(n), a.each(n), a.each(n)),
    "pick": lambda a, n, k: RowOp.pick(
        a.each(k * (n + 3)), a.number(n + 3), a.number(3), a.each(k * n)
    ),
    "temperature": lambda a, n, k: RowOp.attention_temperature(0.1, a.number(n), a.each(1)),
    "clamped_swiglu": lambda a, n, k: RowOp.clamped_swiglu(
        a.each(n), a.each(n), 0.5, a.number(7.0), a.each(n)
    ),
    "mix": lambda a, n, k: RowOp.mix(a.each(k * n), a.each(2 * k), a.each(n)),
    "select": lambda a, n, k: RowOp.select(a.each(n), a.each(n)),
    "join": lambda a, n, k: RowOp.join([a.each(n), a.each(k)], 2.0, a.each(n + k)),
    "spread": lambda a, n, k: RowOp.spread(a.each(2), [a.number(0), a.number(n - 1)], a.each(n)),
    "keep": lambda a, n, k: RowOp.keep(a.each(n), store(a, n)),
    "recall": lambda a, n, k: RowOp.recall(store(a, n), a.number(1), a.each(n)),
    "gather": lambda a, n, k: Stage.gather(
        a.each(n * k), [a.number(n)], a.number(k), a.each(n * k)
    ),
}


def run_op(make, replay, a):
    n, k = a.size(), a.choice([1, 2, 3])
    op = make(a, n, k)
    stage = op if isinstance(op, Stage) else Stage.rows([op])
    replay.join(a.number(0), np.zeros((1, 256 + 8 * a.rows * n * k), np.uint8), None)
    graph = native.Graph([stage], [], a.array(a.choice([1, 8]), VOCABULARY))
    adapters = tuple(a.choice([None, native.Adapter(a.patches)]) for _ in a.lengths)
    for tokens, *_ in replay.run(graph, a.step(), adapters):
        assert a.wrong is not None or all(0 <= token < VOCABULARY for token in tokens)


def run_pack(replay, a):
    n, panels, format = a.size(), a.choice([1, 3]), a.choice([Format.int4, Format.int8])
    packed = a.array(panels, native.padded_width(n) * (16 >> (format == Format.int4)), np.uint8)
    replay.pack(format, a.array(16 * panels, n), a.vector(n), packed, a.vector(16 * panels))


def run_repack(replay, a):
    (format, inputs, stored), rows = stored_format(a), a.size()
    blocks = a.array(rows, stored.row_bytes(inputs), np.uint8)
    panels = a.array(-(-rows // 16), format.panel_bytes(inputs), np.uint8)
    replay.repack(format, a.number(inputs), blocks, panels)


LOADERS = {"pack": run_pack, "repack": run_repack}


@pytest.mark.parametrize("name", [*OPS, *LOADERS])
def test_a_call_stays_in_its_arrays_or_is_refused(name):
    run = LOADERS.get(name, lambda *rest: run_op(OPS[name], *rest))
    sets, refused = native.instruction_sets(), 0
    for seed in range(SEEDS):
        replay, right = native.Replay(sets[seed % len(sets)], 1 + seed % 3), Arguments(seed)
        run(replay, right)
        # An op's own arguments are drawn first, and are outnumbered by the step's.
        turns = right.random.choices(range(right.turns), k=3)
        for wrong in (*turns, *right.random.choices(range(min(12, right.turns)), k=3)):
            try:
                run(replay, Arguments(seed, wrong))
            except (ValueError, TypeError, OverflowError):
                refused += 1
    assert 0 < refused < 6 * SEEDS


def test_threads_can_share_replays_and_a_graph():
    a = Arguments(0)
    graph = native.Graph([attention(a, 64, 3), experts(a, 64, 2)], [], np.ones((8, 37), "f"))
    replays = [native.Replay(native.instruction_sets()[0], 2) for _ in range(2)]
    step, adapters = a.step(), (None,) * len(a.lengths)

    def sample(turn):
        return [tokens for tokens, *_ in replays[turn % 2].run(graph, step, adapters)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(sample, range(200))) == [sample(0)] * 200
