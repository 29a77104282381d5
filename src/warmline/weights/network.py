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
    """Programs that share weights and state. A model has one, and a draft head one a guess."""

    folder: Path
    programs: tuple[Program, ...]
    checkpoint: Checkpoint
    precision: PrecisionPlan
    borrowed: frozenset[str] = frozenset()  # modules whose weights are the target's
    is_head: bool = False  # it can't run on text alone, so it is not calibrated
    share_of: "Network | None" = None  # if this is one rank's, of several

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
        """Its own, each once."""
        named = {m.name: m for program in self.programs for m in program.modules}
        return [module for name, module in named.items() if name not in self.borrowed]
