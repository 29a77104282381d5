"""What a backend is given to run."""

from dataclasses import dataclass, replace
from pathlib import Path

from warmline.program.ops import Module
from warmline.program.program import Program
from warmline.program.sharding import shard
from warmline.weights.checkpoint import Checkpoint
from warmline.weights.precision import PrecisionPlan


@dataclass(frozen=True)
class Network:
    """Programs that share weights and a KV cache: one for a model, one per token for a head."""

    folder: Path
    programs: tuple[Program, ...]
    checkpoint: Checkpoint
    precision: PrecisionPlan
    borrowed: frozenset[str] = frozenset()  # a draft head's modules that use the target's weights
    is_head: bool = False  # a draft head needs the target's hidden states, so isn't calibrated
    share_of: "Network | None" = None  # the unsharded network, if this is one rank's shard

    @property
    def whole(self) -> "Network":
        return self.share_of or self

    def share(self, rank: int, ranks: int) -> "Network":
        if ranks == 1:
            return self
        programs = tuple(shard(program, rank, ranks) for program in self.programs)
        return replace(self, programs=programs, share_of=self)

    @property
    def modules(self) -> list[Module]:
        """Each module once, except the borrowed ones."""
        named = {m.name: m for program in self.programs for m in program.modules}
        return [module for name, module in named.items() if name not in self.borrowed]
