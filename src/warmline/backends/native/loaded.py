"""A network in memory: its packed weights, its cache, and a graph for each of its programs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from hashlib import sha256
from pathlib import Path

from xxhash import xxh3_128_digest

from warmline.backends.native import _native
from warmline.backends.native.arena import Array, allocate
from warmline.backends.native.calibration import calibrate
from warmline.backends.native.formats import PackedWeights
from warmline.backends.native.lowering import Lowering
from warmline.backends.native.packed_file import load_or_pack
from warmline.backends.native.packing import pack
from warmline.backends.native.plan import NetworkPlan
from warmline.backends.native.schedule import Schedule
from warmline.program.ops import Keep, Value
from warmline.progress import track

# Raise this with any change to a kernel's bits, to calibration, or to a layout of weights or cache:
# it makes what was stored before a miss.
ARITHMETIC_VERSION = 1


class Packer:
    """Keeps packed weights in `folder`. `samples` calibrate int8."""

    def __init__(self, replay: _native.Replay, folder: Path, samples: Sequence[list[int]]) -> None:
        self._replay, self._folder, self._samples = replay, folder, samples

    def file(self, source: Path, variant: object) -> Path:
        """One for each source and variant, so that new weights take the place of old ones."""
        name = sha256(repr((source, variant)).encode()).hexdigest()[:32]
        return self._folder / f"{name}.packed"

    def weights(self, plan: NetworkPlan) -> tuple[Array, bytes]:
        """And their checksum."""
        network, layout, checkpoint = plan.network, plan.weights, plan.network.checkpoint
        # What is kept for a drafter has no bearing on the weights.
        programs = [
            replace(program, ops=tuple(op for op in program.ops if not isinstance(op, Keep)))
            for program in network.programs
        ]
        samples = self._samples
        if checkpoint.stamp is None or network.is_head or "int8" not in layout.plan.values():
            samples = []
        if tables := programs[0].position_tables:
            samples = [sample[: tables[0].shape[0]] for sample in samples]

        def build() -> Array:
            energies = calibrate(programs[0], checkpoint, samples, self._replay) if samples else {}
            memory = allocate(layout.arrays.size)
            pack(layout, memory, energies, self._replay, partial(track, description="Packing"))
            return memory

        if checkpoint.stamp is None:
            memory = build()
            return memory, xxh3_128_digest(memory.data)
        file = self.file(network.folder, ([p.ops for p in programs], dict(layout.plan)))
        recipe = repr((ARITHMETIC_VERSION, file.name, checkpoint.stamp, samples))
        return load_or_pack(file, recipe, layout.arrays.size, build)


class LoadedNetwork:
    """A drafter may use the weights and the stores of its `target`."""

    def __init__(
        self, plan: NetworkPlan, blocks: int, packer: Packer, target: "LoadedNetwork | None" = None
    ) -> None:
        memory, checksum = packer.weights(plan)
        programs, is_float32 = plan.network.programs, plan.block.is_float32
        arithmetic = (ARITHMETIC_VERSION, [program.ops for program in programs], is_float32)
        self.fingerprint = sha256(checksum + repr(arithmetic).encode()).digest()
        self.weights: PackedWeights = PackedWeights(
            plan.weights, plan.weights.arrays.views(memory), target.weights if target else None
        )
        # A block's layers lie together, so a block is one run of memory and unused ones cost none.
        self.cache = allocate(blocks * plan.block.size).reshape(blocks, plan.block.size)
        self.parts: dict[int | str, Array] = plan.block.parts(self.cache)
        self._reachable = (target.parts if target else {}) | self.parts
        self.graphs = [
            self._graph(schedule, program.logits, is_float32)
            for schedule, program in zip(plan.schedules, programs, strict=True)
        ]

    def _graph(self, schedule: Schedule, logits: Value, is_float32: bool) -> _native.Graph:
        body, tail = schedule.body.allocate(), schedule.tail.allocate()
        lowering = Lowering(self.weights, body, self._reachable, is_float32)
        return _native.Graph(
            lowering.stages(schedule.body.ops),
            replace(lowering, buffers=tail, selected_from=body).stages(schedule.tail.ops),
            tail[logits],
        )
