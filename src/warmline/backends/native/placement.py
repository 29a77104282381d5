"""Keeps threads, and the weights that they read, on the same NUMA node.

Threads start on contiguous shares of a stage's panels. So when each node has a run of the threads,
it should hold the same run of each stage's panels.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, chain

from warmline.backends.arena import Array
from warmline.backends.native import _native
from warmline.backends.native.expert_fusion import matmuls
from warmline.backends.native.formats import PackedWeights
from warmline.program.ops import Experts, Linear, Op

logger = logging.getLogger("warmline")


def place(
    replay: _native.Replay,
    nodes: Mapping[int, list[list[int]]],
    weights: PackedWeights,
    stages: Iterable[list[Op]],
) -> None:
    """Only an engine with a thread for each core is placed: a smaller one may have neighbours.

    A thread is pinned to a node and not to a core, so it can still move away from a busy one.
    """
    homes = [[*chain(*cores)] for cores in nodes.values() for _ in cores]
    if len(nodes) < 2 or replay.threads != len(homes):
        return
    pinned = all(replay.pin(thread, homes[thread]) for thread in range(1, len(homes)))
    threads = {node: len(cores) for node, cores in nodes.items()}
    parts = (part for ops in stages for part in divide(ops, weights, threads))
    if not (pinned and all(_native.move_to_nodes(*part) for part in parts)):
        logger.info("the system does not allow threads and weights to be placed by NUMA node")


def divide(
    stage: list[Op], weights: PackedWeights, threads: Mapping[int, int]
) -> Iterator[tuple[Array, list[int]]]:
    """Runs of panels, each with its nodes. Any thread may get any expert, so those have all."""
    for op in matmuls(stage):
        if isinstance(op, Experts):
            panels = weights.weight(op)
            yield panels.reshape(-1, panels.shape[-1]), list(threads)
    matrices = [weights.weight(op)[0] for op in stage if isinstance(op, Linear)]
    total, first = sum(map(len, matrices)), 0
    cuts = [
        total * before // sum(threads.values()) for before in accumulate([0, *threads.values()])
    ]
    for panels in matrices:
        for node, start, end in zip(threads, cuts, cuts[1:], strict=False):
            if len(run := panels[max(0, start - first) : max(0, end - first)]):
                yield run, [node]
        first += len(panels)
