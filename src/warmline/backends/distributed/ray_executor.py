"""Ranks as Ray actors, on any hosts of a cluster."""

import os
import socket
from concurrent.futures import Future
from contextlib import suppress
from operator import floordiv
from typing import Any, NamedTuple

import psutil
import ray
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from warmline.backends.distributed.rank import Handle, Rank
from warmline.backends.plan import RankInfo
from warmline.errors import LoadError
from warmline.system.machine import usable_cores

PLACING_SECONDS = 60
_NCCL_SETTINGS = ("NCCL_", "TORCH_NCCL_")


class _Actor(Rank):
    def prepare(self, environment: dict[str, str]) -> str:
        """Returns the address for torch.distributed's rendezvous, should this be rank 0."""
        for name, value in environment.items():
            # A host's own NCCL settings stand, since they may name its interfaces.
            if name not in os.environ or not name.startswith(_NCCL_SETTINGS):
                os.environ[name] = value
        host = ray.util.get_node_ip_address()
        # Left alone, gloo goes by the host's name, which often stands for the loopback address.
        for interface, addresses in psutil.net_if_addrs().items():
            if any(address.address == host for address in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        with socket.create_server((host, 0)) as probe:
            return f"tcp://{host}:{probe.getsockname()[1]}"


def connect() -> None:
    if not ray.is_initialized():
        ray.init(log_to_driver=False)


class Share(NamedTuple):
    """What each rank gets."""

    threads: int
    cpus: int  # to reserve; Ray counts each SMT thread as one


def fit_threads(
    count: int, what: str, threads: int | None, needs_gpu: bool, ranks: int = 1
) -> Share:
    """For each rank of `count` actors: `threads`, or else the most that the nodes have cores for.

    Ray itself would wait for ever for an actor that fits nowhere.
    """
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]
    cpus, gpus = ([int(node["Resources"].get(k, 0)) for node in nodes] for k in ("CPU", "GPU"))

    def fits(each: int, sizes: list[int]) -> bool:
        places = [min(n // each, g if needs_gpu else n) for n, g in zip(sizes, gpus, strict=True)]
        return sum(place // ranks for place in places) >= count

    if not fits(threads or 1, cpus):
        raise LoadError(
            f"the Ray cluster has no room for {count} {what} of {(threads or 1) * ranks} CPUs"
            f"{' and a GPU for each rank' * needs_gpu}: its nodes have {cpus} CPUs"
            f"{f' and {gpus} GPUs' * needs_gpu}"
        )
    if threads:
        return Share(threads, threads)
    cores = [*map(min, cpus, _usable_cores_of(nodes))]
    chosen = max((each for each in range(1, max(cores) + 1) if fits(each, cores)), default=0)
    siblings = min(map(floordiv, cpus, cores))
    return Share(chosen, chosen * siblings) if chosen else Share(1, 1)


def _usable_cores_of(nodes: list[dict[str, Any]]) -> list[int]:
    task = ray.remote(usable_cores)
    places = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes)
    calls = [task.options(num_cpus=0, scheduling_strategy=place).remote() for place in places]
    try:
        return list(ray.get(calls, timeout=PLACING_SECONDS))
    except ray.exceptions.RayError as error:
        raise LoadError(f"Ray could not run Warmline on every node: {error}") from error


def launch(ranks: int, threads: int | None, needs_gpu: bool) -> list[Handle]:
    connect()
    cores, cpus = fit_threads(ranks, "ranks", threads, needs_gpu)
    bundle = {"CPU": cpus} | ({"GPU": 1} if needs_gpu else {})
    group = ray.util.placement_group([bundle] * ranks, "PACK" if needs_gpu else "SPREAD")
    if not group.wait(PLACING_SECONDS):
        ray.util.remove_placement_group(group)
        raise LoadError(f"Ray found no free room for {ranks} ranks in {PLACING_SECONDS} seconds")
    actors = [
        ray.remote(_Actor)
        .options(
            num_cpus=cpus,
            num_gpus=int(needs_gpu),
            max_concurrency=8,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank),
        )
        .remote()
        for rank in range(ranks)
    ]
    passed_on = ("WARMLINE_", *_NCCL_SETTINGS)
    environment = {name: value for name, value in os.environ.items() if name.startswith(passed_on)}
    try:
        rendezvous, *_ = ray.get([actor.prepare.remote(environment) for actor in actors])
    except ray.exceptions.RayError as error:
        ray.util.remove_placement_group(group)
        raise LoadError(f"Ray could not start a rank: {error}") from error
    return [
        _Remote(actor, group, RankInfo(rank, ranks, None, rendezvous, cores))
        for rank, actor in enumerate(actors)
    ]


class _Remote:
    def __init__(self, actor: Any, group: Any, info: RankInfo) -> None:
        self._actor, self._group, self.info = actor, group, info
        self.has_died = False

    def call(self, method: str, *arguments: object) -> Future[Any]:
        future = Future[Any]()

        def settle(done: Future[Any]) -> None:
            if isinstance(error := done.exception(), ray.exceptions.RayTaskError):
                future.set_exception(error.cause)
            elif error:
                self.has_died = True
                future.set_exception(ConnectionError(f"Ray reports {type(error).__name__}"))
            else:
                future.set_result(done.result())

        self._actor.call.remote(method, *arguments).future().add_done_callback(settle)
        return future

    def kill(self) -> None:
        self.has_died = True
        if ray.is_initialized():  # which it no longer is when the interpreter exits
            ray.kill(self._actor)
            with suppress(ValueError):
                ray.util.remove_placement_group(self._group)
