"""Holds the target, its drafter and its adapters, and runs steps."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from warmline.backends.arena import Array
from warmline.backends.native import _native
from warmline.backends.native.adapters import AdapterLayout
from warmline.backends.native.communicator import exchange_bytes, join
from warmline.backends.native.loaded import LoadedNetwork, NetworkPlan
from warmline.backends.native.lowering import fused
from warmline.backends.native.packer import Packer
from warmline.backends.native.placement import place
from warmline.backends.native.schedule import Schedule
from warmline.backends.native.tower import NativeTower
from warmline.backends.packed_file import Store
from warmline.backends.plan import LoadContext
from warmline.backends.tower import TowerRunner
from warmline.engine.step import BLOCK_TOKENS, NO_ADAPTER, Backend, Outcome, Score, Step
from warmline.lora.adapter import Adapter
from warmline.program.ops import CacheGroup, Op
from warmline.program.vision import Tile
from warmline.system.machine import cores_by_node


class NativeBackend(Backend):
    def __init__(
        self, replay: _native.Replay, networks: Sequence[NetworkPlan], context: LoadContext
    ) -> None:
        """The target, then any drafter."""
        self.replay, self._context, self._plan = replay, context, networks[0]
        rank = context.rank_info
        self._exchanges = join(replay, rank, exchange_bytes(networks)) if rank else np.zeros(1)
        packer = Packer(replay, context.folder, context.samples)
        self._target = LoadedNetwork(self._plan, context.num_blocks, packer)
        place(replay, cores_by_node(), self._target.weights, self._stages())
        self._graphs = list(self._target.graphs)
        for drafter in networks[1:]:
            blocks = context.num_draft_blocks
            self._graphs += LoadedNetwork(drafter, blocks, packer, self._target).graphs
        self._adapters: dict[int, _native.Adapter | None] = {NO_ADAPTER: None}
        self._submitted: list[Step] = []
        format = self._plan.cache_format
        self._tower = TowerRunner(
            lambda: NativeTower(context.tower(), format, replay, context.folder)
        )

    @property
    def fingerprint(self) -> bytes:
        return self._target.fingerprint

    @property
    def schedule(self) -> Schedule:
        return self._plan.schedules[0]

    @property
    def progress(self) -> int:
        return int(self._exchanges[0])

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        network = self._plan.network
        patches = self._context.adapter_reader.read_again(adapter)
        layout = AdapterLayout(patches, self._plan.weights)
        build = partial(layout.pack, network.checkpoint)
        if any(patch.magnitude is not None for patch in patches):
            # DoRA's norms take a pass over the base weights, which is worth keeping on disk.
            variant = (adapter.path, self.fingerprint, [m.weight.part for m in network.modules])
            store = Store(self._context.folder)
            memory, _ = store.get(network, variant, adapter.digest, layout.arrays.size, build)
        else:
            memory = build()
        self._adapters[slot] = layout.bind(memory)

    def drop_adapter(self, slot: int) -> None:
        self._adapters.pop(slot, None)

    def block_bytes(self, group: CacheGroup) -> int:
        return self._plan.blocks[group].size

    def read_block(self, group: CacheGroup, block: int) -> bytes:
        return bytes(self._target.caches[group][block].data)

    def write_block(self, group: CacheGroup, block: int, contents: memoryview) -> None:
        self._target.caches[group][block] = np.frombuffer(contents, np.uint8)

    def read_store(self, store: str, blocks: Sequence[int]) -> Array:
        dtype = "float32" if self._plan.cache_format.name == "float32" else "bfloat16"
        kept = self._target.parts[store][list(blocks)].view(dtype)
        return kept.reshape(len(blocks) * BLOCK_TOKENS, -1)

    def stage_seconds(self) -> list[tuple[list[Op], float]]:
        """Spent so far in each of the target's stages, and last, with no ops, in the sampler."""
        return list(zip([*self._stages(), []], self._graphs[0].seconds, strict=True))

    def _stages(self) -> list[list[Op]]:
        return [*fused(self.schedule.body.ops), *fused(self.schedule.tail.ops)]

    def load_tower(self) -> None:
        self._tower.load()

    def encode(self, tile: Tile | None, seconds: float) -> Array | None:
        return self._tower.encode(tile, seconds)

    def submit(self, step: Step) -> None:
        self._submitted.append(step)

    def result(self) -> list[Outcome]:
        # The caller's thread is one of the pool's, so the work happens here and not in `submit`.
        step = self._submitted.pop(0)
        adapters = tuple(self._adapters[slot] for slot in step.adapter_slots.tolist())
        outcomes = self.replay.run(self._graphs[step.program], step, adapters)
        return [
            Outcome(tokens, [*map(Score._make, prompt)], [*map(Score._make, reply)], failed, rows)
            for tokens, prompt, reply, failed, rows in outcomes
        ]

    def interrupt(self) -> None:
        self.replay.interrupt()
