"""All that the native backend can know without allocating."""

import os

from warmline.backends.memory import MemoryPlan
from warmline.backends.native import _native
from warmline.backends.native.adapters import AdapterLayout
from warmline.backends.native.backend import NativeBackend
from warmline.backends.native.formats import block_layouts
from warmline.backends.native.link import link_bytes
from warmline.backends.native.loaded import NetworkPlan
from warmline.backends.plan import LoadContext
from warmline.errors import LoadError
from warmline.lora.patch import Patch
from warmline.runtime.options import Options
from warmline.system.machine import free_memory, usable_cores
from warmline.weights.network import Network


class NativePlan:
    shares_memory = True

    def __init__(self, target: Network, drafter: Network | None, options: Options) -> None:
        self._options, self._instruction_set = options, _instruction_set()
        usual = "float32" if options.dtype == "float32" else "int16"
        format = _native.CacheFormat[options.kv_cache_dtype.replace("auto", usual)]
        self._networks = networks = [
            NetworkPlan(network, options.max_num_batched_tokens, format)
            for network in (target, drafter)
            if network
        ]
        self.blocks, self.whole_blocks = (
            networks[0].blocks,
            block_layouts(target.whole.programs, format),
        )
        self.draft_block_bytes = sum(plan.blocks[True].size for plan in networks[1:])
        threads = options.threads or max(1, usable_cores() // options.tensor_parallel_size)
        self.summary: dict[str, object] = {
            "backend": "native",
            "instruction_set": self._instruction_set,
            "threads": threads,
            "cache_dtype": format.name,
        }
        samplers = threads * 12 * target.programs[0].logits.width
        self.needs = MemoryPlan(
            weights=networks[0].weights.arrays.size,
            drafter=sum(plan.weights.arrays.size for plan in networks[1:]),
            adapters=0,
            scratch=sum(plan.scratch for plan in networks) + samplers + link_bytes(networks),
            block=sum(plan.blocks[False].size for plan in networks),
            passing_block=self.blocks[True].size,
        )

    def free_memory(self) -> int:
        return free_memory()

    def adapter_bytes(self, patches: list[Patch]) -> int:
        return AdapterLayout(patches, self._networks[0].weights).arrays.size

    def load(self, context: LoadContext) -> NativeBackend:
        given = context.place.cores if context.place else None
        threads = self._options.threads or min(usable_cores(), given or usable_cores())
        return NativeBackend(
            _native.Replay(self._instruction_set, threads), self._networks, context
        )


def _instruction_set() -> str:
    usable = _native.instruction_sets()
    name = os.environ.get("WARMLINE_ISA") or usable[0]
    if name not in usable:
        raise LoadError(f"WARMLINE_ISA is {name!r}, but this processor runs {', '.join(usable)}")
    return name
