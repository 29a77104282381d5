"""Replays captured CUDA graphs in place of the Python that made them."""

from collections.abc import Callable, Hashable

import torch


class Graphs:
    """Captured work may use only tensors that outlive it. Work with no graph runs eagerly."""

    def __init__(self, device: torch.device) -> None:
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        # Graphs run one at a time and keep no results in the memory pool, so they can share one.
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self.launches = 0

    def run(self, key: Hashable, work: Callable[[], None]) -> None:
        self.launches += 1
        self._graphs[key].replay() if key in self._graphs else work()

    def capture(self, key: Hashable, work: Callable[[], None]) -> None:
        if self._pool is None:
            return
        work()  # Triton compiles on first use, which is not allowed during capture
        torch.cuda.synchronize()
        self._graphs[key] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graphs[key], self._pool, capture_error_mode="thread_local"):
            work()
