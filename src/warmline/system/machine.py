"""How many cores and how much memory this process may use, inside a container too."""

import os
import platform
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import psutil

# With fewer performance cores than this, as in a thin laptop, the efficiency cores are used too.
MIN_PERFORMANCE_CORES = 4


class _Core(NamedTuple):
    node: str  # NUMA
    processors: list[int]  # its SMT threads
    is_efficiency: bool


def usable_cores(root: Path = Path("/")) -> int:
    """How many threads to run: one for each performance core in the affinity mask and the quota.

    A core's second thread adds nothing to kernels that already fill it, each stage waits for its
    slowest core, and threads beyond a quota are throttled in mid-task.
    """
    if hasattr(os, "sched_getaffinity"):
        return _within_quota(len(_chosen(_cores(root))), root)
    fast = int(_sysctl("hw.perflevel0.physicalcpu") or 0)
    return fast if fast >= MIN_PERFORMANCE_CORES else all_cores()


def all_cores(root: Path = Path("/")) -> int:
    """The same, with the efficiency cores."""
    if hasattr(os, "sched_getaffinity"):
        return _within_quota(len(_cores(root)), root)
    return int(psutil.cpu_count(logical=False) or 1)


def divide_processors(ranks: int, root: Path = Path("/")) -> list[list[int]]:
    """For each rank, its part of one NUMA node, or with more nodes than ranks, a run of nodes."""
    if not (nodes := cores_by_node(root)):
        return [[] for _ in range(ranks)]
    pools = list(nodes.values()) if len(nodes) <= ranks else [[*chain(*nodes.values())]]
    shares = []
    for rank in range(ranks):
        nth, index = divmod(rank, len(pools))
        cores, sharing = pools[index], len(range(index, ranks, len(pools)))
        if sharing <= len(cores):
            cores = cores[len(cores) * nth // sharing : len(cores) * (nth + 1) // sharing]
        shares.append([*chain(*cores)])
    return shares


def cores_by_node(root: Path = Path("/")) -> dict[int, list[list[int]]]:
    """For each NUMA node, the processors of each core that would get a thread."""
    nodes: defaultdict[int, list[list[int]]] = defaultdict(list)
    for core in _chosen(_cores(root)) if hasattr(os, "sched_getaffinity") else ():
        nodes[int(core.node.removeprefix("node") or 0)].append(core.processors)
    return nodes


def processor_name(root: Path = Path("/")) -> str:
    lines = (line.partition(":") for line in _read(root / "proc/cpuinfo").splitlines())
    named = next((name.strip() for key, _, name in lines if key.strip() == "model name"), "")
    return named or _sysctl("machdep.cpu.brand_string") or platform.machine()


def free_memory(root: Path = Path("/")) -> int:
    """Bytes, counting page cache as free."""
    free = int(psutil.virtual_memory().available)
    for group in _cgroups(root, "memory"):
        # Past memory.high a process is not killed, but is throttled until it is of no use.
        files = ("memory.max", "memory.high", "memory.limit_in_bytes")
        if limits := [int(text) for file in files if (text := _read(group / file)).isdigit()]:
            used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
            stat = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            reclaimable = sum(
                int(stat.get(f"total_{name}", stat.get(name, 0)))
                for name in ("active_file", "inactive_file")
            )
            free = min(free, min(limits) - int(used or 0) + reclaimable)
    return max(free, 0)


def _cores(root: Path) -> list[_Core]:
    """Those in the affinity mask. Intel lists its efficiency cores, and Arm rates each core."""
    folders = {
        cpu: root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in sorted(os.sched_getaffinity(0))
    }
    capacities = {cpu: int(_read(folder / "cpu_capacity") or 0) for cpu, folder in folders.items()}
    atoms, most = _listed(_read(root / "sys/devices/cpu_atom/cpus")), max(capacities.values())
    cores: dict[str, _Core] = {}
    for cpu, folder in folders.items():
        node = next((link.name for link in folder.glob("node[0-9]*")), "")
        siblings = _read(folder / "topology/thread_siblings_list") or str(cpu)
        core = _Core(node, [], cpu in atoms or capacities[cpu] < most / 2)
        cores.setdefault(siblings, core).processors.append(cpu)
    return list(cores.values())


def _chosen(cores: list[_Core]) -> list[_Core]:
    fast = [core for core in cores if not core.is_efficiency]
    return fast if len(fast) >= MIN_PERFORMANCE_CORES else cores


def _listed(ranges: str) -> set[int]:
    """From the kernel's form, such as 0-3,8."""
    ends = (part.split("-") for part in ranges.split(",") if part)
    return {cpu for each in ends for cpu in range(int(each[0]), int(each[-1]) + 1)}


def _within_quota(cores: int, root: Path) -> int:
    for group in _cgroups(root, "cpu"):
        quota, period = _read(group / "cpu.max").split() or (
            _read(group / "cpu.cfs_quota_us"),
            _read(group / "cpu.cfs_period_us"),
        )
        if quota.isdigit():
            cores = min(cores, max(1, int(quota) // int(period)))
    return cores


def _sysctl(name: str) -> str:
    """Empty where it is unknown, and on any system but macOS."""
    if platform.system() != "Darwin":
        return ""
    command = ["/usr/sbin/sysctl", "-n", name]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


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
