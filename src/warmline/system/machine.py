"""How many cores and how much memory this process may use, inside a container too."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import psutil


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores within the affinity mask and the CPU quota.

    Threads beyond a quota are throttled in mid-task, and a core's second thread adds nothing to
    kernels that already fill it.
    """
    if not hasattr(os, "sched_getaffinity"):
        return int(psutil.cpu_count(logical=False) or 1)
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_read(root / topology.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    for group in _cgroups(root, "cpu"):
        quota, period = _read(group / "cpu.max").split() or (
            _read(group / "cpu.cfs_quota_us"),
            _read(group / "cpu.cfs_period_us"),
        )
        if quota.isdigit():
            cores = min(cores, max(1, int(quota) // int(period)))
    return cores


def divide_processors(ranks: int, root: Path = Path("/")) -> list[list[int]]:
    """For each rank, processors of one NUMA node. A node's ranks split its cores, if they can."""
    if not hasattr(os, "sched_getaffinity"):
        return [[] for _ in range(ranks)]
    nodes: defaultdict[str, defaultdict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for cpu in sorted(os.sched_getaffinity(0)):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        node = next((link.name for link in folder.glob("node[0-9]*")), "")
        nodes[node][_read(folder / "topology/thread_siblings_list") or str(cpu)].append(cpu)
    by_node, shares = [list(cores.values()) for cores in nodes.values()], []
    for rank in range(ranks):
        nth, index = divmod(rank, len(by_node))
        cores, sharing = by_node[index], len(range(index, ranks, len(by_node)))
        if sharing <= len(cores):
            cores = cores[len(cores) * nth // sharing : len(cores) * (nth + 1) // sharing]
        shares.append([cpu for core in cores for cpu in core])
    return shares


def free_memory(root: Path = Path("/")) -> int:
    """Bytes, counting page cache as free."""
    free = int(psutil.virtual_memory().available)
    for group in _cgroups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
            stat = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            reclaimable = sum(
                int(stat.get(f"total_{name}", stat.get(name, 0)))
                for name in ("active_file", "inactive_file")
            )
            free = min(free, int(limit) - int(used or 0) + reclaimable)
    return free


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's groups, of version 1 or 2, and their parents, whose limits also bind."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _read(file: Path) -> str:
    return file.read_text().strip() if file.is_file() else ""
