"""Replays captured CUDA graphs in place of the Python that made them."""

from collections.abc import Callable, Hashable

import torch


class Graphs:
    """Work must read and write only tensors that outlive it. What has no graph is simply run."""

    def __init__(self, device: torch.device) -> None:
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        # They run one at a time and leave nothing in it, so they can share their memory.
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self.launches = 0

    def run(self, key: Hashable, work: Callable[[], None]) -> None:
        self.launches += 1
        self._graphs[key].replay() if key in self._graphs else work()

    def capture(self, key: Hashable, work: Callable[[], None]) -> None:
        if self._pool is None:
            return
        work()  # compiles, which a capture can't
        torch.cuda.synchronize()
        self._graphs[key] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graphs[key], self._pool, capture_error_mode="thread_local"):
            work()
