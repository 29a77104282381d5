"""What the two backends have in common before they are loaded, and as ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from warmline.backends.blocks import BlockLayout
from warmline.backends.memory import MemoryPlan
from warmline.engine.step import Backend
from warmline.lora.patch import Patch
from warmline.lora.reader import AdapterReader


@dataclass(frozen=True)
class RankInfo:
    """A rank's place in its group."""

    rank: int
    ranks: int
    shared_file: int | None  # a descriptor of memory that all can map, if they are on one host
    rendezvous: str  # for torch.distributed
    cores: int | None = None  # that it has been given


@dataclass(frozen=True)
class LoadContext:
    """What loading needs, besides the plan."""

    memory: MemoryPlan  # for its numbers of blocks
    draft_blocks: int  # passing ones, of a recurrent draft model
    samples: Sequence[list[int]]  # to calibrate on
    folder: Path  # for packed weights
    adapter_reader: AdapterReader
    place: RankInfo | None


class LocalBackend(Backend, Protocol):
    @property
    def progress(self) -> int:
        """Grows for as long as a rank's step is getting on. Any thread may read it."""


class Plan(Protocol):
    """Of one rank. It allocates nothing."""

    needs: MemoryPlan  # with no blocks, no adapters, and nothing free
    summary: dict[str, object]
    shares_memory: bool  # with the other ranks of its host
    # The target's, lasting then passing: this rank's, and those of a single rank.
    blocks: list[BlockLayout]
    whole_blocks: list[BlockLayout]
    draft_block_bytes: int  # of a passing one

    def free_memory(self) -> int: ...

    def adapter_bytes(self, patches: list[Patch]) -> int: ...

    def load(self, context: LoadContext) -> LocalBackend: ...
