"""Ranks as Ray actors, on any hosts of a cluster."""

import os
import socket
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from warmline.backends.distributed.rank import Handle, Rank
from warmline.backends.plan import RankInfo
from warmline.errors import LoadError

PLACING_SECONDS = 60


class _Actor(Rank):
    def prepare(self, environment: dict[str, str]) -> str:
        """Returns the address for torch.distributed's rendezvous, should this be rank 0."""
        os.environ.update(environment)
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


def fit_threads(count: int, what: str, threads: int | None, needs_gpu: bool, ranks: int = 1) -> int:
    """For each rank of `count` actors: `threads`, or else the most that the nodes have room for.

    Ray itself would wait for ever for an actor that fits nowhere.
    """
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    cpus, gpus = ([int(node.get(kind, 0)) for node in nodes] for kind in ("CPU", "GPU"))

    def fits(each: int) -> bool:
        places = [min(c // each, g if needs_gpu else c) for c, g in zip(cpus, gpus, strict=True)]
        return sum(place // ranks for place in places) >= count

    chosen = threads or max(filter(fits, range(1, max(cpus) + 1)), default=1)
    if not fits(chosen):
        raise LoadError(
            f"the Ray cluster has no room for {count} {what} of {chosen * ranks} CPUs"
            f"{' and a GPU for each rank' * needs_gpu}: its nodes have {cpus} CPUs"
            f"{f' and {gpus} GPUs' * needs_gpu}"
        )
    return chosen


def launch(ranks: int, threads: int | None, needs_gpu: bool) -> list[Handle]:
    connect()
    cores = fit_threads(ranks, "ranks", threads, needs_gpu)
    bundle = {"CPU": cores} | ({"GPU": 1} if needs_gpu else {})
    group = ray.util.placement_group([bundle] * ranks, "PACK" if needs_gpu else "SPREAD")
    if not group.wait(PLACING_SECONDS):
        ray.util.remove_placement_group(group)
        raise LoadError(f"Ray found no free room for {ranks} ranks in {PLACING_SECONDS} seconds")
    actors = [
        ray.remote(_Actor)
        .options(
            num_cpus=cores,
            num_gpus=int(needs_gpu),
            max_concurrency=8,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank),
        )
        .remote()
        for rank in range(ranks)
    ]
    environment = {
        name: value for name, value in os.environ.items() if name.startswith("WARMLINE_")
    }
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
