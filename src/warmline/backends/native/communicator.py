"""Connects tensor-parallel ranks: by shared memory, or else by torch.distributed."""

import mmap
import os
from collections.abc import Callable, Sequence

import numpy as np

from warmline.backends.arena import CACHE_LINE, Array, allocate
from warmline.backends.native import _native
from warmline.backends.native.loaded import NetworkPlan
from warmline.backends.plan import RankInfo


def exchange_bytes(networks: Sequence[NetworkPlan]) -> int:
    """For each rank."""
    box = 4 * max(plan.gathered_floats for plan in networks)
    return _native.EXCHANGE_COUNT_BYTES + 2 * (box + CACHE_LINE - box % CACHE_LINE)


def join(replay: _native.Replay, rank_info: RankInfo, row_bytes: int) -> Array:
    """Returns a view of this rank's count of exchanges."""
    size, file = rank_info.ranks * row_bytes, rank_info.shared_file
    if file is not None:
        os.ftruncate(file, size)
        if hasattr(os, "posix_fallocate"):  # or a full /dev/shm would be a crash, in mid-step
            os.posix_fallocate(file, rank_info.rank * row_bytes, row_bytes)
    memory = allocate(size) if file is None else np.frombuffer(mmap.mmap(file, size), np.uint8)
    rows = memory.reshape(rank_info.ranks, row_bytes)
    replay.join(rank_info.rank, rows, _transport(rows, rank_info) if file is None else None)
    return rows[rank_info.rank, :8].view(np.uint64)


def _transport(rows: Array, rank_info: RankInfo) -> Callable[[int, int], None]:
    import torch

    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        "gloo", rank_info.rendezvous, rank=rank_info.rank, world_size=rank_info.ranks
    )
    memory = torch.from_numpy(rows)

    def carry(offset: int, size: int) -> None:
        boxes = list(memory[:, offset : offset + size])
        torch.distributed.all_gather(boxes, boxes[rank_info.rank].clone())

    return carry
