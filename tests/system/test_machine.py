"""Cores and memory, on machines described by made-up /sys and /proc folders."""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import pytest

from warmline.system import machine
from warmline.system.child_process import ChildProcess


@pytest.fixture
def describe(tmp_path, monkeypatch):
    def describe(cores, nodes=1, capacities=()):
        """`cores` lists each one's processors."""
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: {*chain(*cores)}, raising=False)
        for index, siblings in enumerate(cores):
            for cpu in siblings:
                folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}"
                (folder / f"node{index * nodes // len(cores)}").mkdir(parents=True)
                write(folder / "topology/thread_siblings_list", ",".join(map(str, siblings)))
                if capacities:
                    write(folder / "cpu_capacity", capacities[index])
        return tmp_path

    return describe


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"{text}\n")


def with_smt(count):
    return [[core, core + count] for core in range(count)]


def test_ranks_keep_to_a_node_and_split_its_cores(describe):
    root = describe(with_smt(4), nodes=2)
    assert machine.divide_processors(2, root) == [[0, 4, 1, 5], [2, 6, 3, 7]]
    assert machine.divide_processors(3, root) == [[0, 4], [2, 6, 3, 7], [1, 5]]


@pytest.mark.parametrize("nodes", [1, 2, 4, 8])
def test_ranks_get_every_core_once(nodes, describe):
    root = describe(with_smt(16), nodes)
    assert machine.usable_cores(root) == 16
    for ranks in range(1, 9):
        shares = machine.divide_processors(ranks, root)
        assert sorted(chain(*shares)) == list(range(32))
        assert all((cpu + 16) % 32 in share for share in shares for cpu in share)
    assert [sorted(share)[:8] for share in machine.divide_processors(2, root)] == [
        list(range(8)),
        list(range(8, 16)),
    ]


@pytest.mark.parametrize(("performance", "efficiency", "threads"), [(8, 16, 8), (2, 8, 10)])
def test_intels_efficiency_cores(performance, efficiency, threads, describe):
    atoms = range(2 * performance, 2 * performance + efficiency)
    root = describe(with_smt(performance) + [[cpu] for cpu in atoms])
    write(root / "sys/devices/cpu_atom/cpus", f"{atoms[0]}-{atoms[-1]}")
    assert machine.usable_cores(root) == threads
    assert machine.all_cores(root) == performance + efficiency
    assert (atoms[0] in chain(*machine.divide_processors(2, root))) == (threads > performance)


def test_arms_little_cores_are_left_out_but_not_its_middle_ones(describe):
    root = describe([[cpu] for cpu in range(8)], capacities=[300] * 4 + [850] * 3 + [1024])
    assert machine.divide_processors(1, root) == [[4, 5, 6, 7]]
    assert machine.usable_cores(root) == 4


@pytest.mark.parametrize(("performance", "threads"), [("6", 6), ("2", 10), ("", 10)])
def test_apples_efficiency_cores(performance, threads, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(machine.psutil, "cpu_count", lambda logical: 10)
    monkeypatch.setattr(machine, "_sysctl", {"hw.perflevel0.physicalcpu": performance}.get)
    assert machine.usable_cores() == threads


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/app",
            "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/cpu.max": "400000 100000",
            "sys/fs/cgroup/pod/memory.max": "1000",
            "sys/fs/cgroup/pod/memory.current": "900",
            "sys/fs/cgroup/pod/memory.stat": "anon 200\nactive_file 300\ninactive_file 400",
        },
        {
            "proc/self/cgroup": "3:cpu,cpuacct:/docker/1\n2:memory:/docker/1",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "400000",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "900",
            "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 700",
        },
    ],
)
def test_container_limits(files, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert machine.usable_cores(tmp_path) == 8
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert machine.usable_cores(tmp_path) == 4
    assert machine.free_memory(tmp_path) == 800


@pytest.mark.parametrize(
    ("most", "high", "free"), [("max", 600, 500), (400, 600, 300), (900, 50, 0)]
)
def test_memory_high_bounds_the_plan(most, high, free, tmp_path):
    write(tmp_path / "proc/self/cgroup", "0::/app")
    for name, text in {"max": most, "high": high, "current": 100}.items():
        write(tmp_path / f"sys/fs/cgroup/app/memory.{name}", text)
    assert machine.free_memory(tmp_path) == free


def test_a_child_outlives_the_thread_that_asked_for_it(tmp_path):
    write(module := tmp_path / "module.py", "from time import sleep")

    def start():
        child = ChildProcess(module)
        child.call("sleep", 0).result()
        return child

    with ThreadPoolExecutor() as pool:
        child = pool.submit(start).result()
    child.call("sleep", 0.1).result()
    assert child.exit_status is None
    child.kill()
