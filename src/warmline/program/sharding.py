"""Tensor parallelism: one rank's shard of a program.

Every linear is column-parallel (split by output), so there is no all-reduce and the bits don't
change. An op that works per head or per column runs on its rank's columns. Any other op is preceded
by an all-gather, and is then computed whole on every rank.
"""

import math
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

from warmline.program import ops
from warmline.program.ops import Op, Part, Tensor, Value
from warmline.program.program import Program

PANEL = 16  # output columns in a GEMM tile


def shard(program: Program, rank: int, ranks: int) -> Program:
    return replace(program, ops=_Shard(program, rank, ranks).ops, layer_inputs=())


def _units(op: Op) -> int | None:
    """Into how many independent heads or columns the op divides. None if it cannot be split."""
    match op:
        case ops.Activate() | ops.CombineExperts():
            return op.output.width
        case ops.Rope():
            return op.output.width // op.head_size
        case ops.Norm() if op.weight.shape[0] < op.output.width:
            return op.output.width // op.weight.shape[0]
        case ops.StridedSlice():
            return op.inputs[0].width // op.period
        case ops.DeltaRule():
            return op.inputs[1].width // op.state.key_size
        case ops.Mamba2() if not _has_one_group(op):
            return op.inputs[-1].width // op.state.key_size
        case ops.LatentAttention():  # by query head; every rank caches the whole latent
            return op.output.width // op.state.head_size
        case ops.EncoderAttention():
            return op.inputs[1].width // op.head_size
        case ops.Stateful():
            return op.state.heads
    return None


def _has_one_group(op: ops.Mamba2) -> bool:
    return op.inputs[-1].width == op.state.key_size


def _split_inputs(op: Op) -> tuple[Value, ...]:
    """The inputs that are sharded like the output. They come first; the rest are replicated."""
    if isinstance(op, ops.LatentAttention) or (isinstance(op, ops.Mamba2) and _has_one_group(op)):
        return op.inputs[:-2]  # all heads share the last two
    is_scaling = isinstance(op, ops.Activate) and op.inputs[-1].width == 1
    return (
        op.inputs[:1] if is_scaling or isinstance(op, ops.Rope | ops.CombineExperts) else op.inputs
    )


def _units_of_split_ops(program: Program, ranks: int) -> dict[int, int]:
    """`_units` by op index. Ops that feed each other or share a cache are sharded alike."""
    producers = {op.output.source: op for op in program.ops}
    runs: dict[int, list[Op]] = {}
    writers: dict[int, int] = {}
    for op in filter(_units, program.ops):
        joined = [value.source for value in _split_inputs(op)]
        if isinstance(op, ops.Stateful):
            joined.append(writers.setdefault(op.layer, op.output.source))
        run = [op, *{other: None for source in joined for other in runs.get(source, ())}]
        runs |= {member.output.source: run for member in run}

    units = {}
    for source, run in runs.items():
        feeds = [producers[value.source] for op in run for value in _split_inputs(op)]
        widths = [op.weight.shape[0] for op in feeds if isinstance(op, ops.Experts)]
        count = math.gcd(*widths, *filter(None, map(_units, run)))
        if count >= ranks and any(isinstance(op, ops.Linear | ops.Experts) for op in feeds):
            units[source] = _in_panels(count, ranks)
    return units


def _in_panels(units: int, ranks: int) -> int:
    return units // PANEL if units % PANEL == 0 and units >= 8 * PANEL * ranks else units


class _Shard:
    def __init__(self, program: Program, rank: int, ranks: int) -> None:
        self._rank, self._ranks = rank, ranks
        self._units = _units_of_split_ops(program, ranks)
        # How each source is read: a value and its units, or None for all of it on every rank.
        self._reads: defaultdict[int, list[tuple[Value, int] | None]] = defaultdict(list)
        self._reads[program.result.source].append(None)
        for op in program.ops:
            units = self._units.get(op.output.source)
            for index, value in enumerate(op.inputs):
                is_split = index < len(_split_inputs(op))
                self._reads[value.source].append((value, units) if units and is_split else None)

        self._ops: list[Op] = []
        self._whole: dict[int, Value] = {}  # by the original's source
        self._own: dict[tuple[Value, int], Value] = {}  # by the original, and its units
        self._gathers: dict[int, ops.AllGather] = {}  # for when the whole is first needed
        self._slots: dict[int, int] = {}
        for op in program.ops:
            self._add(op)
        self._read_whole(program.result)
        self.ops = tuple(self._ops)

    def _add(self, op: Op) -> None:
        units = self._units.get(op.output.source)
        split = _split_inputs(op) if units else ()
        inputs = [self._read_own(value, units or 1) for value in split]
        if split and isinstance(op, ops.LatentAttention):
            # Its queries come from a grouped GEMM, which is split within each head.
            inputs[0] = self._own_columns(split[0], units or 1)
        inputs += map(self._read_whole, op.inputs[len(split) :])
        own = replace(op, inputs=tuple(inputs))
        if isinstance(own, ops.Linear | ops.Experts):
            self._add_linear(own)
        elif units:
            if isinstance(own, ops.Stateful) and not isinstance(own, ops.LatentAttention):
                heads = self._cuts(own.state.heads, units)[self._rank]
                own = replace(
                    own, state=replace(own.state, heads=len(heads), first_head=heads.start)
                )
            slots = self._slots.get(op.inputs[0].source, 1) if isinstance(op, ops.Activate) else 1
            self._add_split(own, units, slots)
        else:
            self._whole[op.output.source] = self._emit(own, op.output.width)

    def _add_linear(self, op: ops.Linear | ops.Experts) -> None:
        rows, reads = op.weight.shape[0], [*dict.fromkeys(self._reads[op.output.source])]
        pieces, slots = [read for read in reads if read], op.output.width // rows
        if pieces == reads and any(value != op.output for value, _ in pieces):
            # A fused projection, such as qkv_proj: this rank takes its part of each piece.
            runs = [self._cuts(v.width, units, v.offset)[self._rank] for v, units in pieces]
            output, offset = self._emit(_with_rows(op, runs), sum(map(len, runs))), 0
            for piece, run in zip(pieces, runs, strict=True):
                self._own[piece] = Value(output.source, len(run), offset)
                offset += len(run)
        elif pieces == reads[:1] == reads or rows >= PANEL * self._ranks:
            units = pieces[0][1] if pieces == reads else _in_panels(rows, self._ranks)
            self._add_split(_with_rows(op, [self._cuts(rows, units)[self._rank]]), units, slots)
        else:
            self._whole[op.output.source] = self._emit(op, op.output.width)

    def _add_split(self, op: Op, units: int, slots: int) -> None:
        widths = tuple(map(len, self._cuts(op.output.width // slots, units)))
        own = self._own[op.output, units] = self._emit(op, slots * widths[self._rank])
        self._gathers[op.output.source] = ops.AllGather((own,), op.output, widths, slots)
        self._slots[op.output.source] = slots

    def _read_whole(self, value: Value) -> Value:
        if gather := self._gathers.pop(value.source, None):
            self._whole[value.source] = self._emit(gather, gather.output.width)
        return replace(value, source=self._whole[value.source].source)

    def _read_own(self, value: Value, units: int) -> Value:
        return self._own.get((value, units)) or self._own_columns(value, units)

    def _own_columns(self, value: Value, units: int) -> Value:
        columns = self._cuts(value.width, units, value.offset)[self._rank]
        return Value(self._read_whole(value).source, len(columns), columns.start)

    def _cuts(self, width: int, units: int, offset: int = 0) -> list[range]:
        """Each rank's columns: whole units, as evenly as they go."""
        edges = (offset + units * r // self._ranks * width // units for r in range(self._ranks + 1))
        return [range(*pair) for pair in pairwise(edges)]

    def _emit(self, op: Op, width: int) -> Value:
        self._ops.append(replace(op, output=Value(len(self._ops), width)))
        return self._ops[-1].output


def _with_rows(op: ops.Module, runs: list[range]) -> ops.Module:
    def narrowed(tensor: Tensor) -> Tensor:
        shape = (sum(map(len, runs)), *tensor.shape[1:])
        return replace(tensor, shape=shape, part=Part(tuple(runs), tensor.shape[0]))

    return replace(op, weight=narrowed(op.weight), bias=op.bias and narrowed(op.bias))
