"""Plans the native backend's memory, then fills it and runs steps."""

import os
from collections.abc import Sequence
from functools import partial
from hashlib import sha256
from itertools import accumulate
from pathlib import Path

from xxhash import xxh3_128_digest

from warmline.backends.memory import MemoryPlan, plan_cache
from warmline.backends.native import _native
from warmline.backends.native.adapters import AdapterLayout
from warmline.backends.native.arena import Array, allocate
from warmline.backends.native.calibration import calibrate
from warmline.backends.native.formats import PackedWeights, WeightLayout, state_bytes
from warmline.backends.native.lowering import Lowering
from warmline.backends.native.packed_file import load_or_pack
from warmline.backends.native.packing import pack
from warmline.backends.native.schedule import make_schedule
from warmline.engine.step import NO_ADAPTER, Outcome, Score, Step
from warmline.errors import LoadError
from warmline.machine import free_memory, usable_cores
from warmline.options import Options
from warmline.program.ops import Program
from warmline.progress import track
from warmline.weights.adapters import Adapter, AdapterReader
from warmline.weights.checkpoint import Checkpoint
from warmline.weights.precision import PrecisionPlan

# Raise this with any change to a kernel's bits, to calibration, or to a layout of weights or cache:
# it makes what was stored before a miss.
ARITHMETIC_VERSION = 1
LOGIT_ROWS = 64  # computed at a time; enough that the head is bound by multiplying, not reading


class NativePlan:
    """All that can be known without allocating."""

    def __init__(
        self,
        program: Program,
        checkpoint: Checkpoint,
        precision: PrecisionPlan,
        adapter_bytes: int,
        options: Options,
    ) -> None:
        self.program = program
        self.instruction_set = _instruction_set()
        self.threads = options.threads or usable_cores()
        self.is_float32_cache = "float32" in (options.kv_cache_dtype, options.dtype)
        self.weights = WeightLayout(program.modules, precision, checkpoint)
        rows = options.max_num_batched_tokens
        self.schedule = make_schedule(program, precision, rows, min(rows, LOGIT_ROWS))
        self.layer_bytes = [state_bytes(state, self.is_float32_cache) for state in program.states]
        samplers = self.threads * 12 * program.logits.width
        fixed = MemoryPlan(
            free=free_memory(),
            weights=self.weights.arrays.size,
            adapters=adapter_bytes,
            scratch=self.schedule.body.layout.size + self.schedule.tail.layout.size + samplers,
            block=sum(self.layer_bytes),
        )
        self.memory = plan_cache(fixed, program.context_length, options)


class NativeBackend:
    def __init__(
        self,
        plan: NativePlan,
        samples: Sequence[list[int]],
        packed_stem: Path,
        adapter_reader: AdapterReader,
    ) -> None:
        """`samples` calibrate int8. Packed weights are kept in a file named from `packed_stem`."""
        self._replay = _native.Replay(plan.instruction_set, plan.threads)
        memory, checksum = self._load_weights(plan, samples, packed_stem)
        weights = PackedWeights(plan.weights, plan.weights.arrays.views(memory))
        arithmetic = (ARITHMETIC_VERSION, plan.program.ops, plan.is_float32_cache)
        self.fingerprint = sha256(checksum + repr(arithmetic).encode()).digest()

        # A block's layers lie together, so a block is one run of memory and unused ones cost none.
        self._cache = allocate(plan.memory.cache).reshape(plan.memory.blocks, plan.memory.block)
        self.block_bytes = plan.memory.block
        ends = list(accumulate(plan.layer_bytes))
        caches = {i: self._cache[:, end - plan.layer_bytes[i] : end] for i, end in enumerate(ends)}
        body, tail = plan.schedule.body.allocate(), plan.schedule.tail.allocate()
        self._graph = _native.Graph(
            Lowering(weights, body, caches, plan.is_float32_cache).stages(plan.schedule.body.ops),
            Lowering(weights, tail, {}, False, selected_from=body).stages(plan.schedule.tail.ops),
            tail[plan.program.logits],
        )
        self._submitted: list[Step] = []
        self._layout, self._stem, self._adapter_reader = plan.weights, packed_stem, adapter_reader
        self._adapters: dict[int, _native.Adapter | None] = {NO_ADAPTER: None}

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        patches = self._adapter_reader.read(adapter.folder, adapter.digest).patches
        layout = AdapterLayout(patches, self._layout.plan)
        build = partial(layout.pack, self._layout.checkpoint)
        if any(patch.magnitude is not None for patch in patches):
            # DoRA's norms take a pass over the base weights, which is worth keeping on disk.
            name = f"{self._stem.name}-{sha256(bytes(adapter.folder)).hexdigest()[:16]}.packed"
            recipe = repr((self.fingerprint, self._layout.checkpoint.stamp, adapter.digest))
            memory, _ = load_or_pack(self._stem.with_name(name), recipe, layout.arrays.size, build)
        else:
            memory = build()
        self._adapters[slot] = layout.bind(memory, self._layout.index_of)

    def drop_adapter(self, slot: int) -> None:
        self._adapters.pop(slot, None)

    def read_block(self, block: int) -> bytes:
        return bytes(self._cache[block].data)

    def write_block(self, block: int, contents: memoryview) -> None:
        self._cache[block] = contents

    def submit(self, step: Step) -> None:
        self._submitted.append(step)

    def result(self) -> list[Outcome]:
        # The caller's thread is one of the pool's, so the work happens here and not in `submit`.
        step = self._submitted.pop(0)
        adapters = tuple(self._adapters[slot] for slot in step.adapter_slots.tolist())
        return [
            Outcome(tokens, [*map(Score._make, prompt_scores)], [*map(Score._make, scores)], failed)
            for tokens, prompt_scores, scores, failed in self._replay.run(
                self._graph, step, adapters
            )
        ]

    def interrupt(self) -> None:
        self._replay.interrupt()

    def _load_weights(
        self, plan: NativePlan, samples: Sequence[list[int]], stem: Path
    ) -> tuple[Array, bytes]:
        layout, checkpoint = plan.weights, plan.weights.checkpoint
        if checkpoint.stamp is None or "int8" not in layout.plan.values():
            samples = []

        def build() -> Array:
            energies = calibrate(plan.program, checkpoint, samples, self._replay) if samples else {}
            memory = allocate(layout.arrays.size)
            pack(layout, memory, energies, self._replay, partial(track, description="Packing"))
            return memory

        if checkpoint.stamp is None:
            memory = build()
            return memory, xxh3_128_digest(memory.data)
        variant = sha256(repr((plan.program.ops, dict(layout.plan))).encode()).hexdigest()[:12]
        recipe = repr((ARITHMETIC_VERSION, variant, checkpoint.stamp, samples))
        file = stem.with_name(f"{stem.name}-{variant}.packed")
        return load_or_pack(file, recipe, layout.arrays.size, build)


def _instruction_set() -> str:
    usable = _native.instruction_sets()
    name = os.environ.get("WARMLINE_ISA") or usable[0]
    if name not in usable:
        raise LoadError(f"WARMLINE_ISA is {name!r}, but this processor runs {', '.join(usable)}")
    return name
