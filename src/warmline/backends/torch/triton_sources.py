"""The Triton kernels: norms, RoPE, FlashAttention, tiled GEMMs, LoRA's shrink and expand, sampling.

Arrays are contiguous and row-major, and a KV cache block holds 16 positions. Each kernel's tile is
its `constexpr` arguments, which kernels.py chooses when it launches it.
"""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as Array


@triton.jit
def norm(
    x: Array,
    weight: Array,
    bias: Array,
    y: Array,
    epsilon: Array,
    SIZE: constexpr,
    WIDTH: constexpr,
    CENTRE: constexpr,
):
    columns = tl.arange(0, WIDTH)
    inside, at = columns < SIZE, tl.program_id(0).to(tl.int64) * SIZE + columns
    values = tl.load(x + at, inside, 0.0)
    if CENTRE:
        values = tl.where(inside, values - tl.sum(values) / SIZE, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / SIZE + epsilon) * tl.load(weight + columns, inside)
    if bias is not None:
        values += tl.load(bias + columns, inside)
    tl.store(y + at, values, inside)


@triton.jit
def _rotated(
    head: Array, angles: Array, row: Array, HALF: constexpr, SIZE: constexpr, WIDTH: constexpr
):
    columns = tl.arange(0, WIDTH)
    values = tl.load(head + columns, columns < SIZE, 0.0)
    if HALF > 0:
        is_rotary, is_first = columns < 2 * HALF, columns < HALF
        other = tl.load(head + tl.where(is_first, columns + HALF, columns - HALF), is_rotary, 0.0)
        own = angles + row * 2 * HALF + columns % HALF
        sines = tl.load(own + HALF, is_rotary, 0.0)
        values = values * tl.load(own, is_rotary, 1.0) + other * tl.where(is_first, -sines, sines)
    return values


@triton.jit
def rope_and_store(
    q: Array,
    k: Array,
    v: Array,
    angles: Array,
    y: Array,
    cache: Array,
    blocks: Array,
    positions: Array,
    BLOCK_STRIDE: constexpr,
    HEADS: constexpr,
    KEY_HEADS: constexpr,
    HALF: constexpr,
    SIZE: constexpr,
    WIDTH: constexpr,
):
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns = tl.arange(0, WIDTH)
    inside = columns < SIZE
    if head < HEADS:
        at = (row * HEADS + head) * SIZE
        tl.store(y + at + columns, _rotated(q + at, angles, row, HALF, SIZE, WIDTH), inside)
    elif KEY_HEADS > 0:
        own = (row * KEY_HEADS + head - HEADS) * SIZE
        slot = (head - HEADS) * 32 + (tl.load(positions + row) & 15)
        to = cache + tl.load(blocks + row) * BLOCK_STRIDE + slot * SIZE + columns
        tl.store(to, _rotated(k + own, angles, row, HALF, SIZE, WIDTH), inside)
        tl.store(to + 16 * SIZE, tl.load(v + own + columns, inside), inside)


@triton.jit
def paged_attention(
    q: Array,
    y: Array,
    cache: Array,
    tables: Array,
    tiles: Array,
    sinks: Array,
    scale: Array,
    SOFT_CAP: constexpr,
    BLOCK_STRIDE: constexpr,
    TABLE_STRIDE: constexpr,
    WINDOW: constexpr,
    HEADS: constexpr,
    GROUP: constexpr,
    SIZE: constexpr,
    HEIGHT: constexpr,
    WIDTH: constexpr,
    STEP: constexpr,
):
    """FlashAttention over a paged KV cache, with an online softmax.

    A tile's rows are some tokens of one sequence, times the query heads that share a KV head.
    """
    tile, head = tiles + 4 * tl.program_id(0), tl.program_id(1)
    table, tokens, first = (
        tables + tl.load(tile) * TABLE_STRIDE,
        tl.load(tile + 2),
        tl.load(tile + 3),
    )
    lines, columns = tl.arange(0, HEIGHT), tl.arange(0, WIDTH)[None, :]
    token = lines // GROUP
    at = (((tl.load(tile + 1) + token) * HEADS + head) * GROUP + lines % GROUP)[
        :, None
    ] * SIZE + columns
    inside = (token < tokens)[:, None] & (columns < SIZE)
    queries = tl.load(q + at, inside, 0.0).to(cache.dtype.element_ty)

    top, mass = tl.full((HEIGHT,), -1e30, tl.float32), tl.zeros((HEIGHT,), tl.float32)
    if sinks is not None:  # a sink is a first score, whose value is zero
        top, mass = tl.load(sinks + head * GROUP + lines % GROUP), mass + 1.0
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    start, end = tl.maximum(first - WINDOW + 1, 0), tl.where(tokens > 0, first + tokens, 0)
    while start < end:
        seen = start + tl.arange(0, STEP)
        block = tl.load(table + seen // 16, seen < end, 0).to(tl.int64)
        keys = cache + (block * BLOCK_STRIDE + (head * 32 + seen % 16) * SIZE)[:, None] + columns
        stored = (seen < end)[:, None] & (columns < SIZE)
        scores = (
            tl.dot(queries, tl.trans(tl.load(keys, stored, 0.0)), input_precision="ieee") * scale
        )
        if SOFT_CAP > 0:  # tanh(x) is 2 * sigmoid(2 * x) - 1
            scores = (2.0 * tl.sigmoid(scores * (2.0 / SOFT_CAP)) - 1.0) * SOFT_CAP
        distance = (first + token)[:, None] - seen[None, :]
        scores = tl.where((distance >= 0) & (distance < WINDOW), scores, float("-inf"))
        highest = tl.maximum(top, tl.max(scores, 1))
        old, weights = tl.exp(top - highest), tl.exp(scores - highest[:, None])
        values = tl.load(keys + 16 * SIZE, stored, 0.0)
        total = total * old[:, None] + tl.dot(
            weights.to(values.dtype), values, input_precision="ieee"
        )
        top, mass, start = highest, mass * old + tl.sum(weights, 1), start + STEP
    tl.store(y + at, total / tl.maximum(mass, 1e-30)[:, None], inside)


@triton.jit
def latent_attention(
    q: Array,
    q_rope: Array,
    y: Array,
    cache: Array,
    tables: Array,
    sequences: Array,
    lengths: Array,
    scale: Array,
    BLOCK_STRIDE: constexpr,
    TABLE_STRIDE: constexpr,
    HEADS: constexpr,
    SIZE: constexpr,
    ROPE: constexpr,
    WIDTH: constexpr,
    ROPE_WIDTH: constexpr,
):
    """A tile is 16 heads of one token. Each block of latents is loaded once, as keys and values."""
    row, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * 16 + tl.arange(0, 16)[:, None]
    table, end = tables + tl.load(sequences + row) * TABLE_STRIDE, tl.load(lengths + row)
    columns, rope_columns = tl.arange(0, WIDTH)[None, :], tl.arange(0, ROPE_WIDTH)[None, :]
    at, inside = (row * HEADS + heads) * SIZE + columns, (heads < HEADS) & (columns < SIZE)
    queries = tl.load(q + at, inside, 0.0).to(cache.dtype.element_ty)
    rope_at = q_rope + (row * HEADS + heads) * ROPE + rope_columns
    rope_queries = tl.load(rope_at, (heads < HEADS) & (rope_columns < ROPE), 0.0).to(queries.dtype)

    top, mass = tl.full((16,), -1e30, tl.float32), tl.zeros((16,), tl.float32)
    total, slots, start = tl.zeros((16, WIDTH), tl.float32), tl.arange(0, 16), 0
    while start < end:
        block = cache + tl.load(table + start // 16).to(tl.int64) * BLOCK_STRIDE
        stored, seen = block + slots[:, None] * (SIZE + ROPE), start + slots < end
        latents = tl.load(stored + columns, seen[:, None] & (columns < SIZE), 0.0)
        keys = tl.load(stored + SIZE + rope_columns, seen[:, None] & (rope_columns < ROPE), 0.0)
        scores = tl.dot(queries, tl.trans(latents), input_precision="ieee")
        scores = tl.dot(rope_queries, tl.trans(keys), scores, input_precision="ieee")
        scores = tl.where(seen[None, :], scores * scale, float("-inf"))
        highest = tl.maximum(top, tl.max(scores, 1))
        old, weights = tl.exp(top - highest), tl.exp(scores - highest[:, None])
        total = total * old[:, None] + tl.dot(
            weights.to(latents.dtype), latents, input_precision="ieee"
        )
        top, mass, start = highest, mass * old + tl.sum(weights, 1), start + 16
    tl.store(y + at, total / tl.maximum(mass, 1e-30)[:, None], inside)


@triton.jit
def _advanced(
    matrix: Array,
    record: Array,
    KEYS: constexpr,
    VALUES: constexpr,
    HEIGHT: constexpr,
    WIDTH: constexpr,
    CORRECTS: constexpr,
):
    lines, columns = tl.arange(0, HEIGHT), tl.arange(0, WIDTH)
    key = tl.load(record + lines, lines < KEYS, 0.0)[:, None]
    matrix *= tl.load(record + KEYS + VALUES)
    delta = tl.load(record + KEYS + columns, columns < VALUES, 0.0)
    if CORRECTS:  # the delta rule does, and Mamba-2 does not
        delta -= tl.sum(key * matrix, 0)
    return matrix + key * (delta * tl.load(record + KEYS + VALUES + 1))[None, :]


@triton.jit
def delta_rule(
    q: Array,
    records: Array,
    y: Array,
    cache: Array,
    tables: Array,
    starts: Array,
    counts: Array,
    firsts: Array,
    BLOCK_STRIDE: constexpr,
    TABLE_STRIDE: constexpr,
    HEADS: constexpr,
    KEYS: constexpr,
    VALUES: constexpr,
    HEIGHT: constexpr,
    WIDTH: constexpr,
    CORRECTS: constexpr,
):
    """Gated DeltaNet. A block stores the state at its start, and records to replay from there."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    RECORD: constexpr = KEYS + VALUES + 2
    table, own = tables + sequence * TABLE_STRIDE, cache + head * (KEYS * VALUES + 16 * RECORD)
    position, row = tl.load(starts + sequence), tl.load(firsts + sequence) * HEADS + head
    end = position + tl.load(counts + sequence)
    lines, columns = tl.arange(0, HEIGHT), tl.arange(0, WIDTH)
    cells = lines[:, None] * VALUES + columns[None, :]
    inside = (lines < KEYS)[:, None] & (columns < VALUES)[None, :]

    matrix = tl.zeros((HEIGHT, WIDTH), tl.float32)
    if (position > 0) & (position < end):
        before = own + tl.load(table + (position - 1) // 16).to(tl.int64) * BLOCK_STRIDE
        matrix = tl.load(before + cells, inside, 0.0)
        for slot in range(16):
            if slot <= (position - 1) % 16:
                matrix = _advanced(
                    matrix,
                    before + KEYS * VALUES + slot * RECORD,
                    KEYS,
                    VALUES,
                    HEIGHT,
                    WIDTH,
                    CORRECTS,
                )
    while position < end:
        tl.debug_barrier()  # this block may be the memory that was just read or written
        block = own + tl.load(table + position // 16).to(tl.int64) * BLOCK_STRIDE
        if position % 16 == 0:
            tl.store(block + cells, matrix, inside)
        record, fields = (
            records + row * RECORD,
            tl.arange(0, 4 * (HEIGHT if HEIGHT > WIDTH else WIDTH)),
        )
        kept = block + KEYS * VALUES + position % 16 * RECORD
        tl.store(kept + fields, tl.load(record + fields, fields < RECORD), fields < RECORD)
        matrix = _advanced(matrix, record, KEYS, VALUES, HEIGHT, WIDTH, CORRECTS)
        query = tl.load(q + row * KEYS + lines, lines < KEYS, 0.0)
        tl.store(y + row * VALUES + columns, tl.sum(query[:, None] * matrix, 0), columns < VALUES)
        position, row = position + 1, row + HEADS


@triton.jit(do_not_specialize=["rows"])
def int8_linear(
    x: Array,
    weights: Array,
    scales: Array,
    y: Array,
    rows: Array,
    OUTPUTS: constexpr,
    INPUTS: constexpr,
    HEIGHT: constexpr,
    WIDTH: constexpr,
    DEPTH: constexpr,
):
    columns = (tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)).to(tl.int64)[None, :]
    lines = (tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)).to(tl.int64)[:, None]
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        at = start + tl.arange(0, DEPTH)
        left = tl.load(
            x + lines * INPUTS + at[None, :], (lines < rows) & (at < INPUTS)[None, :], 0.0
        )
        right = tl.load(
            weights + columns * INPUTS + at[:, None],
            (columns < OUTPUTS) & (at < INPUTS)[:, None],
            0,
        )
        total = tl.dot(left, right.to(left.dtype), total, input_precision="ieee")
    total *= tl.load(scales + columns, columns < OUTPUTS)
    tl.store(y + lines * OUTPUTS + columns, total, (lines < rows) & (columns < OUTPUTS))


@triton.jit
def _field(
    field: Array, line: Array, at: Array, inside: Array, INPUTS: constexpr, GROUP: constexpr
):
    return tl.load(field + line * (INPUTS // GROUP) + at // GROUP, inside, 0)


@triton.jit(do_not_specialize=["rows"])
def quantized_linear(
    x: Array,
    chosen: Array,
    codes: Array,
    scales: Array,
    subscales: Array,
    offsets: Array,
    suboffsets: Array,
    zeros: Array,
    signs: Array,
    table: Array,
    order: Array,
    y: Array,
    rows: Array,
    OUTPUTS: constexpr,
    INPUTS: constexpr,
    BITS: constexpr,
    VECTOR: constexpr,
    GROUP: constexpr,
    SUBGROUP: constexpr,
    HEIGHT: constexpr,
    WIDTH: constexpr,
    DEPTH: constexpr,
):
    """A GEMM that dequantises each tile of weights in registers, by quantized.py's formula."""
    tile, expert = tl.program_id(0).to(tl.int64), 0
    if chosen is None:
        lines = tile * HEIGHT + tl.arange(0, HEIGHT)[:, None]
        is_live = lines < rows
    else:  # each row has an expert of its own, and so a tile of its own
        lines, expert = tile + tl.arange(0, HEIGHT)[:, None], tl.load(chosen + tile)
        is_live = lines == tile
    columns = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)).to(tl.int64)[:, None]
    own, total = expert * OUTPUTS + columns, tl.zeros((HEIGHT, WIDTH), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        at = start + tl.arange(0, DEPTH)[None, :]
        inside, bit = (columns < OUTPUTS) & (at < INPUTS), at // VECTOR * BITS
        stream = codes + own * (INPUTS // VECTOR * BITS // 8)
        code = tl.load(stream + bit // 8, inside, 0).to(tl.int32)
        if 8 % BITS:
            code |= tl.load(stream + (bit + BITS - 1) // 8, inside, 0).to(tl.int32) << 8
        weights = tl.load(table + (code >> bit % 8 & (1 << BITS) - 1) * VECTOR + at % VECTOR)
        if zeros is not None:
            weights -= _field(zeros, own, at, inside, INPUTS, GROUP)
        weights *= _field(scales, own, at, inside, INPUTS, GROUP).to(tl.float32)
        if subscales is not None:
            weights *= _field(subscales, own, at, inside, INPUTS, SUBGROUP)
        if signs is not None:
            weights *= 1 - 2 * (
                _field(signs, own, at, inside, INPUTS, 8).to(tl.int32) >> at % 8 & 1
            )
        if offsets is not None:
            offset = _field(offsets, own, at, inside, INPUTS, GROUP).to(tl.float32)
            if suboffsets is not None:
                offset *= _field(suboffsets, own, at, inside, INPUTS, SUBGROUP)
            weights += offset
        source = at if order is None else tl.load(order + expert * INPUTS + at, at < INPUTS, 0)
        left = tl.load(x + lines * INPUTS + source, is_live & (at < INPUTS), 0.0)
        total = tl.dot(left, tl.trans(weights.to(left.dtype)), total, input_precision="ieee")
    outputs = tl.trans(columns)
    tl.store(y + lines * OUTPUTS + outputs, total, is_live & (outputs < OUTPUTS))


@triton.jit
def _times_vector(
    matrix: Array, lines: Array, inside: Array, x: Array, INPUTS: constexpr, DEPTH: constexpr
):
    total = tl.zeros((lines.shape[0], DEPTH), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        at = start + tl.arange(0, DEPTH)[None, :]
        weights = tl.load(matrix + lines[:, None] * INPUTS + at, inside[:, None] & (at < INPUTS), 0)
        total += weights.to(tl.float32) * tl.load(x + at, at < INPUTS, 0.0)
    return tl.sum(total, 1)


@triton.jit
def experts(
    x: Array,
    chosen: Array,
    weights: Array,
    scales: Array,
    y: Array,
    OUTPUTS: constexpr,
    INPUTS: constexpr,
    WIDTH: constexpr,
    DEPTH: constexpr,
):
    choice, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    lines, inside = tl.load(chosen + choice) * OUTPUTS + columns, columns < OUTPUTS
    total = _times_vector(weights, lines, inside, x + choice * INPUTS, INPUTS, DEPTH)
    if scales is not None:
        total *= tl.load(scales + lines, inside)
    tl.store(y + choice * OUTPUTS + columns, total, inside)


# Batched LoRA, as Punica's shrink and expand. The directory has a row per LoRA slot: the rank, then
# the addresses of down, up, scale and shift, or 0. `like` only gives the matrices' dtype.
@triton.jit
def lora_shrink(
    x: Array,
    low: Array,
    directory: Array,
    slots: Array,
    like: Array,
    INPUTS: constexpr,
    MAX_RANK: constexpr,
    HEIGHT: constexpr,
    DEPTH: constexpr,
):
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEIGHT
    slot = tl.load(slots + row)
    rank = tl.load(directory + 5 * slot, slot >= 0, 0)
    while start < rank:
        down, lines = tl.load(directory + 5 * slot + 1).to(like.dtype), start + tl.arange(0, HEIGHT)
        total = _times_vector(down, lines, lines < rank, x + row * INPUTS, INPUTS, DEPTH)
        tl.store(low + row * MAX_RANK + lines, total, lines < rank)
        start += tl.num_programs(1) * HEIGHT


@triton.jit
def lora_expand(
    low: Array,
    y: Array,
    directory: Array,
    slots: Array,
    like: Array,
    OUTPUTS: constexpr,
    MAX_RANK: constexpr,
    WIDTH: constexpr,
    DEPTH: constexpr,
):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    slot, inside = tl.load(slots + row), columns < OUTPUTS
    if slot >= 0:
        entry = directory + 5 * slot
        rank, up = tl.load(entry), tl.load(entry + 2).to(like.dtype)
        total, start = tl.load(y + row * OUTPUTS + columns, inside), 0
        while start < rank:
            at = start + tl.arange(0, DEPTH)[None, :]
            weights = tl.load(up + columns[:, None] * rank + at, inside[:, None] & (at < rank), 0)
            total += tl.sum(
                weights.to(tl.float32) * tl.load(low + row * MAX_RANK + at, at < rank, 0.0), 1
            )
            start += DEPTH
        scale, shift = tl.load(entry + 3), tl.load(entry + 4)
        if scale != 0:
            total *= tl.load(scale.to(y.dtype) + columns, inside)
        if shift != 0:
            total += tl.load(shift.to(y.dtype) + columns, inside)
        tl.store(y + row * OUTPUTS + columns, total, inside)


@triton.jit
def exponential_race(
    weights: Array,
    keys: Array,
    times: Array,
    winners: Array,
    VOCABULARY: constexpr,
    PIECES: constexpr,
    WIDTH: constexpr,
):
    row, piece = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tokens = piece * WIDTH + tl.arange(0, WIDTH)
    x = tl.load(keys + row).to(tl.uint64) + tokens.to(tl.uint64) * 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    rest = 1.0 - (((x ^ x >> 31) >> 12).to(tl.float64) + 0.5) / 2**52
    weight = tl.load(weights + row * VOCABULARY + tokens, tokens < VOCABULARY, 0.0).to(tl.float64)
    time = tl.where(weight > 0, -tl.log(rest) / tl.where(weight > 0, weight, 1.0), float("inf"))
    tl.store(times + row * PIECES + piece, tl.min(time, 0))
    tl.store(winners + row * PIECES + piece, piece * WIDTH + tl.argmin(time, 0))
