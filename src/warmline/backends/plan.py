"""What the two backends have in common before they are loaded, and as tensor-parallel ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from warmline.backends.blocks import BlockLayout
from warmline.backends.memory import MemoryPlan
from warmline.engine.step import Backend
from warmline.lora.patch import Patch
from warmline.lora.reader import AdapterReader
from warmline.program.ops import CacheGroup
from warmline.weights.network import Network

# The native backend's, by instruction set and size. Models that agree on both share one.
ThreadPools = dict[tuple[str, int], Any]


@dataclass(frozen=True)
class BackendConfig:
    kind: str  # native or torch
    device: str  # cpu or cuda
    threads: int | None  # of each rank; None for its share of the cores
    ranks: int
    are_ranks_local: bool  # on this host, as opposed to wherever Ray puts them
    kv_cache_dtype: str  # int8, float32, or auto for the backend's own 16 bits
    max_num_seqs: int
    max_num_batched_tokens: int
    lora_slots: int


@dataclass(frozen=True)
class RankInfo:
    rank: int
    ranks: int
    shared_file: int | None  # a descriptor of memory that all can map, if they are on one host
    rendezvous: str  # for torch.distributed
    cores: int | None = None  # that it has been given


@dataclass(frozen=True)
class LoadContext:
    """What loading a backend needs, besides its plan."""

    num_blocks: tuple[int, ...]  # by KV cache group
    draft_state_blocks: int  # for a recurrent draft model
    usable_memory: int  # in bytes, less what adapters may take
    samples: Callable[[], Sequence[list[int]]]  # to calibrate on; made only if they are needed
    folder: Path  # for packed weights
    adapter_reader: AdapterReader
    rank_info: RankInfo | None
    thread_pools: ThreadPools
    tower: Callable[[], Network]  # the vision tower, asked for when the first image comes

    @property
    def num_draft_blocks(self) -> tuple[int, ...]:
        """A drafter mirrors the target's full-attention blocks, and has no sliding windows."""
        return self.num_blocks[CacheGroup.FULL], 0, self.draft_state_blocks


class LocalBackend(Backend, Protocol):
    @property
    def progress(self) -> int:
        """A counter that grows while a rank's step is not stuck. Any thread may read it."""


class BackendPlan(Protocol):
    """One rank's sizes and layouts. Nothing is allocated until `load`."""

    needs: MemoryPlan  # with no blocks, no adapters, and nothing free
    summary: dict[str, object]
    shares_memory: bool  # with the other ranks of its host
    blocks: list[BlockLayout]  # the target's, by KV cache group
    whole_blocks: list[BlockLayout]  # the same, for the unsharded model
    draft_state_bytes: int  # in one block of a recurrent draft model

    def free_memory(self) -> int: ...

    def adapter_bytes(self, patches: list[Patch]) -> int: ...

    def load(self, context: LoadContext) -> LocalBackend: ...
