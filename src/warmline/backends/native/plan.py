"""All that the native backend can know without allocating."""

import os

from warmline.backends.memory import MemoryPlan, plan_cache
from warmline.backends.native import _native
from warmline.backends.native.formats import BlockLayout, WeightLayout
from warmline.backends.native.schedule import make_schedule
from warmline.errors import LoadError
from warmline.machine import free_memory, usable_cores
from warmline.options import Options
from warmline.weights.network import Network

LOGIT_ROWS = 64  # computed at a time; enough that the head is bound by multiplying, not reading


class NetworkPlan:
    def __init__(self, network: Network, rows: int, is_float32_cache: bool) -> None:
        self.network = network
        self.weights = WeightLayout(network.modules, network.precision, network.checkpoint)
        self.block = BlockLayout(network.programs, is_float32_cache)
        self.schedules = [
            make_schedule(program, network.precision, rows, min(rows, LOGIT_ROWS))
            for program in network.programs
        ]
        self.scratch = sum(s.body.layout.size + s.tail.layout.size for s in self.schedules)


class NativePlan:
    def __init__(
        self, target: Network, drafter: Network | None, adapter_bytes: int, options: Options
    ) -> None:
        self.instruction_set = _instruction_set()
        self.threads = options.threads or usable_cores()
        self.is_float32_cache = "float32" in (options.kv_cache_dtype, options.dtype)
        rows, (program,) = options.max_num_batched_tokens, target.programs
        self.target = NetworkPlan(target, rows, self.is_float32_cache)
        self.drafter = NetworkPlan(drafter, rows, self.is_float32_cache) if drafter else None
        both = [plan for plan in (self.target, self.drafter) if plan]
        samplers = self.threads * 12 * program.logits.width
        fixed = MemoryPlan(
            free=free_memory(),
            weights=self.target.weights.arrays.size,
            drafter=self.drafter.weights.arrays.size if self.drafter else 0,
            adapters=adapter_bytes,
            scratch=sum(plan.scratch for plan in both) + samplers,
            block=sum(plan.block.size for plan in both),
        )
        self.memory = plan_cache(fixed, program.context_length, options)


def _instruction_set() -> str:
    usable = _native.instruction_sets()
    name = os.environ.get("WARMLINE_ISA") or usable[0]
    if name not in usable:
        raise LoadError(f"WARMLINE_ISA is {name!r}, but this processor runs {', '.join(usable)}")
    return name
