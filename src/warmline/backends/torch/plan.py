"""The torch backend's memory plan and KV cache layouts, computed before anything is loaded."""

import gc
import math
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from warmline.backends.blocks import BlockLayout, block_bytes
from warmline.backends.memory import MARGIN, MemoryPlan
from warmline.backends.plan import BackendConfig, LoadContext
from warmline.backends.torch.adapters import patch_bytes
from warmline.backends.torch.backend import TorchBackend
from warmline.backends.torch.rounds import LOGIT_ROWS
from warmline.backends.torch.state import head_bytes
from warmline.backends.torch.weights import weight_bytes
from warmline.errors import LoadError, require_extra
from warmline.lora.patch import Patch
from warmline.program.ops import CacheGroup
from warmline.program.program import Program
from warmline.system.machine import free_memory
from warmline.weights.network import Network

GRAPHS_MARGIN = 10**9  # bytes on a GPU, for CUDA graphs, compiled kernels and library workspaces
RANK_MARGIN = 15 * 10**8  # for a rank's CUDA context and NCCL buffers, outside PyTorch's allocator


class TorchPlan:
    def __init__(self, target: Network, drafter: Network | None, config: BackendConfig) -> None:
        self._config, self._networks = config, [n for n in (target, drafter) if n]
        self.shares_memory = config.device != "cuda"
        if "int4" in target.precision.values() or config.kv_cache_dtype == "int8":
            raise LoadError("int4 weights and an int8 cache need the native backend, on a CPU")
        is_float32 = config.kv_cache_dtype == "float32"
        self._cache_dtype = torch.float32 if is_float32 else torch.bfloat16
        self.blocks, self.whole_blocks = (
            self._layouts(target.programs),
            self._layouts(target.whole.programs),
        )
        drafters = [self._layouts(network.programs) for network in self._networks[1:]]
        self.draft_state_bytes = sum(drafter[CacheGroup.RECURRENT].size for drafter in drafters)
        self.summary: dict[str, object] = {
            "backend": "torch",
            "device": "cpu" if self.shares_memory else "cuda",
            "cache_dtype": "float32" if is_float32 else "bfloat16",
        }
        is_rank = config.ranks > 1 or not config.are_ranks_local
        self._rank_bytes = RANK_MARGIN if is_rank and not self.shares_memory else 0
        self.needs = MemoryPlan(
            weights=weight_bytes(target),
            drafter=sum(map(weight_bytes, self._networks[1:])),
            adapters=0,
            scratch=self._scratch_bytes(),
            block_bytes=block_bytes([self.blocks, *drafters]),
            margin=MARGIN if self.shares_memory else GRAPHS_MARGIN + self._rank_bytes,
            cache_share=0.25 if self.shares_memory else 0.9,
        )

    def free_memory(self) -> int:
        return free_memory() if self.shares_memory else _free_on_gpu(self._config)

    def adapter_bytes(self, patches: list[Patch]) -> int:
        return patch_bytes(patches, self._networks[0])

    def load(self, context: LoadContext) -> TorchBackend:
        layouts = [self._layouts(network.programs) for network in self._networks]
        context = replace(context, usable_memory=context.usable_memory - self._rank_bytes)
        return TorchBackend(self._networks, layouts, self._cache_dtype, self._config, context)

    def _layouts(self, programs: Sequence[Program]) -> list[BlockLayout]:
        element = self._cache_dtype.itemsize
        size = partial(head_bytes, element=element)
        return [BlockLayout(programs, group, size, element) for group in CacheGroup]

    def _scratch_bytes(self) -> int:
        """An upper estimate, which warm-up checks against the peak that it measures."""
        (program,), rows = self._networks[0].programs, self._config.max_num_batched_tokens
        body = (program.without_head() if program.output == "logits" else program).ops
        widest, vocabulary = max(op.output.width for op in body), program.result.width
        sequences = min(rows, self._config.max_num_seqs)
        tables = sequences * 6 * (vocabulary + program.context_length) + rows * math.ceil(
            vocabulary / 8
        )
        sampler = min(rows, LOGIT_ROWS) * (64 * vocabulary + 24 * program.context_length)
        return rows * widest * 4 * 10 + tables + sampler


def _free_on_gpu(config: BackendConfig) -> int:
    if not torch.cuda.is_available():
        why = (
            "PyTorch finds no GPU or driver"
            if torch.version.cuda
            else "this PyTorch is built for CPUs only"
        )
        raise LoadError(f'device is "cuda", but {why}')
    require_extra('device "cuda"', "torch", "triton")
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise LoadError(
            'device "cuda" needs a C compiler, with which Triton builds its launchers: '
            "install gcc or clang, or name one in CC"
        )
    ranks, cards = config.ranks, torch.cuda.device_count()
    if config.are_ranks_local and ranks > cards:
        raise LoadError(f"{ranks} ranks need a GPU each, but this host has {cards}")
    if torch.cuda.is_initialized():  # a closed model's memory is still PyTorch's
        gc.collect()
        torch.cuda.empty_cache()
    return min(int(torch.cuda.mem_get_info(card)[0]) for card in range(min(ranks, cards)))
