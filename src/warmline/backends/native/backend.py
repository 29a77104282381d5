"""Holds the target, its drafter and its adapters, and runs steps."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from warmline.backends.native import _native
from warmline.backends.native.adapters import AdapterLayout
from warmline.backends.native.arena import Array
from warmline.backends.native.loaded import LoadedNetwork, Packer
from warmline.backends.native.packed_file import load_or_pack
from warmline.backends.native.plan import NativePlan
from warmline.engine.step import BLOCK_TOKENS, NO_ADAPTER, Outcome, Score, Step
from warmline.weights.adapters import Adapter, AdapterReader


class NativeBackend:
    def __init__(
        self,
        plan: NativePlan,
        samples: Sequence[list[int]],
        packed_folder: Path,
        adapter_reader: AdapterReader,
    ) -> None:
        self._replay = _native.Replay(plan.instruction_set, plan.threads)
        self._packer = Packer(self._replay, packed_folder, samples)
        self._target = LoadedNetwork(plan.target, plan.memory.blocks, self._packer)
        self._graphs = list(self._target.graphs)
        if plan.drafter:
            drafter = LoadedNetwork(plan.drafter, plan.memory.blocks, self._packer, self._target)
            self._graphs += drafter.graphs
        self.fingerprint, self.block_bytes = self._target.fingerprint, plan.target.block.size
        self._plan, self._adapter_reader = plan.target, adapter_reader
        self._adapters: dict[int, _native.Adapter | None] = {NO_ADAPTER: None}
        self._submitted: list[Step] = []

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        network = self._plan.network
        patches = self._adapter_reader.read(adapter.folder, adapter).patches
        layout = AdapterLayout(patches, network.precision)
        build = partial(layout.pack, network.checkpoint)
        if any(patch.magnitude is not None for patch in patches):
            # DoRA's norms take a pass over the base weights, which is worth keeping on disk.
            file = self._packer.file(adapter.folder, self.fingerprint)
            recipe = repr((self.fingerprint, network.checkpoint.stamp, adapter.digest))
            memory, _ = load_or_pack(file, recipe, layout.arrays.size, build)
        else:
            memory = build()
        self._adapters[slot] = layout.bind(memory, self._plan.weights.index_of)

    def drop_adapter(self, slot: int) -> None:
        self._adapters.pop(slot, None)

    def read_block(self, block: int) -> bytes:
        return bytes(self._target.cache[block].data)

    def write_block(self, block: int, contents: memoryview) -> None:
        self._target.cache[block] = contents

    def read_store(self, store: str, blocks: Sequence[int]) -> Array:
        """A row for each position of these blocks."""
        dtype = "float32" if self._plan.block.is_float32 else "bfloat16"
        kept = self._target.parts[store][list(blocks)].view(dtype)
        return kept.reshape(len(blocks) * BLOCK_TOKENS, -1)

    def submit(self, step: Step) -> None:
        self._submitted.append(step)

    def result(self) -> list[Outcome]:
        # The caller's thread is one of the pool's, so the work happens here and not in `submit`.
        step = self._submitted.pop(0)
        adapters = tuple(self._adapters[slot] for slot in step.adapter_slots.tolist())
        outcomes = self._replay.run(self._graphs[step.program], step, adapters)
        return [
            Outcome(tokens, [*map(Score._make, prompt_scores)], [*map(Score._make, scores)], failed)
            for tokens, prompt_scores, scores, failed in outcomes
        ]

    def interrupt(self) -> None:
        self._replay.interrupt()
