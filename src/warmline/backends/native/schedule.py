"""Rewrites a program into the order that the kernels run, and gives each value a buffer."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import count, groupby

from warmline.backends.arena import Array, Layout, allocate
from warmline.backends.native import _native
from warmline.backends.native.expert_fusion import fuse_experts
from warmline.backends.native.formats import InputFormat
from warmline.program.ops import (
    Activate,
    Add,
    Attention,
    Experts,
    Keep,
    Linear,
    Op,
    Rope,
    SequenceOp,
    Stateful,
    Value,
    Vector,
)
from warmline.program.program import Program


@dataclass(frozen=True)
class Quantize(Op):
    """Prepares a value for the quantised linears that read it, which take this as a last input."""

    reader: Linear | Experts  # the first of them
    format: InputFormat


@dataclass(frozen=True)
class Select(Op):
    """Copies the rows whose result is read from the body's buffer to the tail's."""


class Section:
    """Ops, with buffers of `rows` rows that are reused once their last reader has run."""

    def __init__(self, ops: list[Op], rows: int, kept: Iterable[Value] = ()) -> None:
        self.ops, self.rows = ops, rows
        self.layout: Layout[int] = Layout()
        self._slot_of: dict[int, int] = {}

        last_read = {value.source: index for index, op in enumerate(ops) for value in op.inputs}
        last_read |= {value.source: len(ops) for value in kept}
        widths = {op.output.source: op.output.width for op in ops if not isinstance(op, Vector)}
        unused: defaultdict[int, list[int]] = defaultdict(list)
        for index, op in enumerate(ops):
            if isinstance(op, Vector):  # which is read where it lies
                continue
            width = op.output.width
            sources = dict.fromkeys(value.source for value in op.inputs)
            spent = [at for at in sources if last_read[at] == index and at in widths]
            # Row ops are bound by memory, and writing over the input saves a third of the traffic.
            first = op.inputs[0].source if isinstance(op, Add | Activate | Rope) else None
            if first in spent and widths[first] == width:
                spent.remove(first)
                slot = self._slot_of[first]
            else:
                slot = unused[width].pop() if unused[width] else index
            self._slot_of[op.output.source] = slot
            # An odd number of cache lines keeps a column's rows out of each other's cache sets.
            self.layout.add(slot, (rows, (width + -width % 16) | 16))
            for source in spent:
                unused[widths[source]].append(self._slot_of[source])

    def allocate(self) -> "Buffers":
        slots = self.layout.views(allocate(self.layout.size))
        return Buffers({source: slots[slot] for source, slot in self._slot_of.items()})


@dataclass(frozen=True)
class Buffers:
    by_source: dict[int, Array]

    def __getitem__(self, value: Value) -> Array:
        return self.by_source[value.source][:, value.offset : value.offset + value.width]


@dataclass(frozen=True)
class Schedule:
    body: Section  # runs on every row
    tail: Section  # the rest, which runs only on the rows whose result is read


def make_schedule(
    program: Program, formats: Mapping[str, InputFormat], rows: int, tail_rows: int
) -> Schedule:
    cut = max((at for at, op in enumerate(program.ops, 1) if _needs_every_row(op)), default=0)
    cut = len(program.ops) if program.output == "every_row" else cut
    body, tail = program.ops[:cut], program.ops[cut:]
    read_later = {value.source for op in tail for value in op.inputs} | {program.result.source}
    carried = [op.output for op in body if op.output.source in read_later]
    selects = [Select((), value) for value in carried]
    sources = count(len(program.ops))

    def lowered(ops: Iterable[Op]) -> list[Op]:
        return [*fuse_experts([*quantize_inputs(ops, formats, sources)])]

    return Schedule(
        Section(lowered(body), rows, kept=carried),
        Section([*selects, *lowered(tail)], tail_rows),
    )


def _needs_every_row(op: Op) -> bool:
    if isinstance(op, SequenceOp):
        return True
    only_reads = isinstance(op, Attention) and len(op.inputs) == 1
    return op.every_row if isinstance(op, Keep) else isinstance(op, Stateful) and not only_reads


def quantize_inputs(
    ops: Iterable[Op], formats: Mapping[str, InputFormat], sources: Iterator[int]
) -> Iterator[Op]:
    """Neighbours with one input stay one stage, even if they want it in different formats.

    So each takes all of its quantised forms as inputs, and no output is given one's buffer.
    """
    quantized: dict[tuple[Value, InputFormat], Value] = {}
    for _, neighbours in groupby(ops, lambda op: isinstance(op, Linear | Experts) and op.inputs):
        run, own = list(neighbours), dict[Value, Value]()
        for op in run:
            if isinstance(op, Linear | Experts) and (format := formats.get(op.name)):
                if (key := (op.inputs[0], format)) not in quantized:
                    yield (quantize := _quantize(op, format, next(sources)))
                    quantized[key] = quantize.output
                own[op.output] = quantized[key]
        for op in run:
            forms = sorted(dict.fromkeys(own.values()), key=lambda form: form == own.get(op.output))
            yield replace(op, inputs=(*op.inputs, *forms))


def _quantize(op: Linear | Experts, format: InputFormat, source: int) -> Quantize:
    inputs = op.weight.shape[1]
    is_apart = isinstance(op, Experts) and (not op.shares_input or bool(format.order))
    slots = op.slots if isinstance(op, Experts) and is_apart else 1
    size = _native.activation_blocks_bytes if format.group else _native.quantized_row_bytes
    output = Value(source, slots * size(inputs) // 4)
    return Quantize(op.inputs if is_apart else op.inputs[:1], output, op, format)
