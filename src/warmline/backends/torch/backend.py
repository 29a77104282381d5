"""Holds the target, its drafter and its adapters on a device, and runs steps."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256
from types import ModuleType

import numpy as np
import torch

from warmline.backends.arena import Array
from warmline.backends.blocks import BlockLayout
from warmline.backends.memory import size_text
from warmline.backends.packed_file import Store
from warmline.backends.plan import BackendConfig, LoadContext
from warmline.backends.torch import reference_kernels
from warmline.backends.torch.adapters import AdapterBank
from warmline.backends.torch.batch import Batch
from warmline.backends.torch.graphs import Graphs
from warmline.backends.torch.interpreter import Interpreter
from warmline.backends.torch.rounds import PendingStep, Rounds
from warmline.backends.torch.state import Caches
from warmline.backends.torch.tower import TorchTower
from warmline.backends.torch.weights import Weight, load_weights
from warmline.backends.tower import TowerRunner
from warmline.engine.step import BLOCK_TOKENS, Backend, Outcome, Step
from warmline.errors import EngineError, LoadError
from warmline.lora.adapter import Adapter
from warmline.program.ops import CacheGroup
from warmline.program.vision import Tile
from warmline.weights.network import Network

LAYOUT_VERSION = 1  # raise it with any change to what a KV cache block holds


def kernels_for(device: torch.device) -> ModuleType:
    if device.type != "cuda":
        return reference_kernels
    from warmline.backends.torch import kernels

    return kernels


class TorchBackend(Backend):
    def __init__(
        self,
        networks: Sequence[Network],
        layouts: Sequence[list[BlockLayout]],
        cache_dtype: torch.dtype,
        config: BackendConfig,
        context: LoadContext,
    ) -> None:
        """`networks` and `layouts` have the target's first, then any drafter's."""
        self._context, self._device = context, _take_device(config, context)
        device, target = self._device, networks[0]
        taken_before = torch.cuda.memory_reserved() if device.type == "cuda" else 0
        self._fingerprint = _fingerprint(
            target.whole, Store(context.folder), (cache_dtype, device.type)
        )
        self._bank, self._graphs = AdapterBank(target, config.lora_slots, device), Graphs(device)

        kernels, programs = kernels_for(device), list[Interpreter]()
        weights: dict[str, Weight] = {}
        self._caches: list[Caches] = []
        for network, layout, num_blocks in zip(
            networks, layouts, (context.num_blocks, context.num_draft_blocks), strict=False
        ):
            self._caches.append(Caches(network.programs, layout, num_blocks, cache_dtype, device))
            # A draft head may use the target's weights, and the hidden states that it stored.
            weights, parts = (
                weights | load_weights(network, device),
                self._caches[0].parts | self._caches[-1].parts,
            )
            programs += [
                Interpreter(p, weights, parts, self._bank, kernels) for p in network.programs
            ]

        (program,), rows = target.programs, config.max_num_batched_tokens
        positions = min(program.context_length, context.num_blocks[CacheGroup.FULL] * BLOCK_TOKENS)
        batch = Batch(min(rows, config.max_num_seqs), rows, positions, program.result.width, device)
        self._rounds = Rounds(programs, batch, self._graphs, kernels)
        self._pending: list[tuple[PendingStep, int, float]] = []
        self._seconds_per_round = 0.01
        self._fault: str | None = None
        bank = self._bank
        self._tower = TowerRunner(lambda: TorchTower(context.tower(), bank, kernels))
        self._warm_up(taken_before)

    @property
    def fingerprint(self) -> bytes:
        return self._fingerprint

    @property
    def progress(self) -> int:
        return self._graphs.launches

    @property
    def is_lost(self) -> bool:
        return self._fault is not None

    def restart(self) -> dict[int, Exception]:
        """Only a new process gets a new CUDA context. Ranks are restarted by their driver."""
        raise EngineError(f"the GPU has faulted, and this process must be restarted: {self._fault}")

    def block_bytes(self, group: CacheGroup) -> int:
        return int(self._caches[0].blocks[group].shape[1])

    def read_block(self, group: CacheGroup, block: int) -> bytes:
        return bytes(self._caches[0].blocks[group][block].cpu().numpy().data)

    def write_block(self, group: CacheGroup, block: int, contents: memoryview) -> None:
        self._caches[0].blocks[group][block] = torch.tensor(np.frombuffer(contents, np.uint8))

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        self._bank.load(slot, self._context.adapter_reader.read_again(adapter))

    def drop_adapter(self, slot: int) -> None:
        self._bank.drop(slot)

    def load_tower(self) -> None:
        self._tower.load()

    def encode(self, tile: Tile | None, seconds: float) -> Array | None:
        with self._on_device():
            return self._tower.encode(tile, seconds)

    def submit(self, step: Step) -> None:
        with self._on_device():
            rounds, started = self._rounds_for(step), time.monotonic()
            scope = self._bank.begin_step(step.adapter_slots.tolist())
            self._pending.append((self._rounds.launch(step, rounds, scope), rounds, started))

    def result(self) -> list[Outcome]:
        pending, rounds, started = self._pending.pop(0)
        with self._on_device():
            outcomes = pending.outcomes()
        if pending.step.rounds > 1:
            self._seconds_per_round = (time.monotonic() - started) / rounds
        return outcomes

    def interrupt(self) -> None:
        """The rounds are all queued at once, so a step can't end early."""

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        """After a fault such as an illegal address, every later CUDA call fails too."""
        if self._device.type != "cuda":
            yield
            return
        try:
            torch.cuda.set_device(self._device)  # the current device is per thread
            yield
        except Exception:
            try:
                torch.cuda.synchronize(self._device)
            except RuntimeError as error:
                self._fault = str(error).partition("\n")[0]
            raise

    def _rounds_for(self, step: Step) -> int:
        rounds = min(step.rounds, max(1, int(step.limits.max())))
        if rounds > 1 and self._context.rank_info:  # all ranks must run the same number of rounds
            seconds = torch.tensor(self._seconds_per_round, device=self._device)
            torch.distributed.broadcast(seconds, 0)
            self._seconds_per_round = seconds.item()
        return int(min(rounds, step.seconds / self._seconds_per_round + 1))

    def _warm_up(self, taken_before: int) -> None:
        if self._device.type != "cuda":
            return
        usable = self._context.usable_memory
        torch.cuda.reset_peak_memory_stats()
        self._rounds.capture()
        if (peak := torch.cuda.max_memory_reserved() - taken_before) > usable:
            raise LoadError(
                f"warm-up took {size_text(peak)} of the GPU's {size_text(usable)}; "
                "lower kv_cache_memory_bytes or max_num_batched_tokens"
            )


def _take_device(config: BackendConfig, context: LoadContext) -> torch.device:
    rank_info, device = context.rank_info, torch.device("cpu")
    if config.device == "cuda":
        # Ray shows each rank only its own GPU.
        device = torch.device(
            "cuda", rank_info.rank % torch.cuda.device_count() if rank_info else 0
        )
        torch.cuda.set_device(device)
    elif threads := config.threads or (rank_info and rank_info.cores):
        torch.set_num_threads(threads)
    if rank_info:
        kind = "nccl" if config.device == "cuda" else "gloo"
        torch.distributed.init_process_group(
            kind, rank_info.rendezvous, rank=rank_info.rank, world_size=rank_info.ranks
        )
    return device


def _fingerprint(network: Network, store: Store, arithmetic: object) -> bytes:
    digest, _ = store.get(
        network, "digest", (), 16, lambda: np.frombuffer(network.checkpoint.digest(), np.uint8)
    )
    shapes = (
        LAYOUT_VERSION,
        arithmetic,
        [p.ops for p in network.programs],
        dict(network.precision),
    )
    return sha256(digest.tobytes() + repr(shapes).encode()).digest()
