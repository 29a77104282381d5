"""All that the native backend can know without allocating."""

import os

from warmline.backends.blocks import block_bytes
from warmline.backends.memory import MemoryPlan
from warmline.backends.native import _native
from warmline.backends.native.adapters import AdapterLayout
from warmline.backends.native.backend import NativeBackend
from warmline.backends.native.communicator import exchange_bytes
from warmline.backends.native.formats import block_layouts
from warmline.backends.native.loaded import NetworkPlan
from warmline.backends.plan import BackendConfig, LoadContext
from warmline.errors import LoadError
from warmline.lora.patch import Patch
from warmline.program.ops import CacheGroup
from warmline.system.machine import free_memory, usable_cores
from warmline.weights.network import Network


class NativePlan:
    shares_memory = True

    def __init__(self, target: Network, drafter: Network | None, config: BackendConfig) -> None:
        self._config, self._instruction_set = config, _instruction_set()
        format = _native.CacheFormat[config.kv_cache_dtype.replace("auto", "int16")]
        rows = config.max_num_batched_tokens
        self._networks = networks = [NetworkPlan(target, rows, format)]
        if drafter:
            networks.append(NetworkPlan(drafter, rows, format, networks[0]))
        self.blocks, self.whole_blocks = (
            networks[0].blocks,
            block_layouts(target.whole.programs, format),
        )
        self.draft_state_bytes = sum(
            plan.blocks[CacheGroup.RECURRENT].size for plan in networks[1:]
        )
        threads = config.threads or max(1, usable_cores() // config.ranks)
        self.summary: dict[str, object] = {
            "backend": "native",
            "instruction_set": self._instruction_set,
            "threads": threads,
            "cache_dtype": format.name,
        }
        samplers = threads * 12 * target.programs[0].result.width
        self.needs = MemoryPlan(
            weights=networks[0].weights.arrays.size,
            drafter=sum(plan.weights.arrays.size for plan in networks[1:]),
            adapters=0,
            scratch=sum(plan.scratch for plan in networks) + samplers + exchange_bytes(networks),
            block_bytes=block_bytes([plan.blocks for plan in networks]),
        )

    def free_memory(self) -> int:
        return free_memory()

    def adapter_bytes(self, patches: list[Patch]) -> int:
        return AdapterLayout(patches, self._networks[0].weights).arrays.size

    def load(self, context: LoadContext) -> NativeBackend:
        given = context.rank_info.cores if context.rank_info else None
        threads = self._config.threads or min(usable_cores(), given or usable_cores())
        pools, key = context.thread_pools, (self._instruction_set, threads)
        if key not in pools:
            pools[key] = _native.Replay(*key)
        return NativeBackend(pools[key], self._networks, context)


def _instruction_set() -> str:
    usable = _native.instruction_sets()
    name = os.environ.get("WARMLINE_ISA") or usable[0]
    if name not in usable:
        raise LoadError(f"WARMLINE_ISA is {name!r}, but this processor runs {', '.join(usable)}")
    return name
