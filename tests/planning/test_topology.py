import ctypes
import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from numadeck.hardware.advice import advise
from numadeck.hardware.kernel_files import format_ids, parse_ids
from numadeck.hardware.machine import Core, SharedCache
from numadeck.hardware.topology import read_topology
from numadeck.planning.shards import choose_shards
from numadeck.settings import Settings
from tests.planning.machines import (
    GIB,
    FakeNode,
    cgroup_v2,
    cores,
    machine,
    two_sockets,
    write_files,
)

IMPORT = "from numadeck.hardware.topology import read_topology"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's own files")


@linux_only
def test_this_machine_agrees_with_the_system_calls():
    topology = read_topology()
    assert set(topology.limits.cpus) == os.sched_getaffinity(0)
    assert sum(len(node.cpus) for node in topology.nodes) == os.sysconf("SC_NPROCESSORS_ONLN")
    assert topology.memory_bytes == psutil.virtual_memory().total
    assert 0 < topology.headroom_bytes <= topology.memory_bytes


def cpus_seen_after(*steps, **environment):
    command = [sys.executable, "-c", "\n".join((*steps, "print(*read_topology().limits.cpus)"))]
    return set(map(int, subprocess.check_output(command, env=os.environ | environment).split()))


@linux_only
def test_taskset_counts_but_a_library_pinning_the_main_thread_does_not():
    allowed = os.sched_getaffinity(0)
    pin = f"import os; os.sched_setaffinity(0, [{max(allowed)}])"
    assert cpus_seen_after(pin, IMPORT) == {max(allowed)}
    assert cpus_seen_after(IMPORT, pin) == allowed


@linux_only
def test_torch_binding_the_main_thread_first_does_not_shrink_the_machine():
    assert cpus_seen_after("import torch", IMPORT, OMP_PROC_BIND="true") == os.sched_getaffinity(0)


def test_sockets_siblings_distances_caches_and_huge_pages():
    cache = "sys/devices/system/cpu/cpu0/cache"
    topology = two_sockets(
        2,
        files={
            f"{cache}/index0/level": 1,
            f"{cache}/index3/level": 3,
            f"{cache}/index3/size": "32768K",
            f"{cache}/index3/shared_cpu_list": "0-1,4-5",
            "sys/kernel/mm/transparent_hugepage/enabled": "always [madvise] never",
            "sys/kernel/mm/transparent_hugepage/hpage_pmd_size": 2 << 20,
            "sys/devices/system/node/node1/hugepages/hugepages-1048576kB/nr_hugepages": 3,
        },
    )
    assert (topology.sockets, topology.cpu_model) == (2, "Imaginary 9000")
    assert topology.node(1).cores == (Core((2, 6), 1), Core((3, 7), 1))
    assert topology.node(1).distances == {0: 21, 1: 10}
    assert topology.caches == (SharedCache(3, 32 << 20, (0, 1, 4, 5)),)
    assert (topology.huge_pages, topology.huge_page_bytes) == ("madvise", 2 << 20)
    assert [node.reserved_huge_bytes for node in topology.nodes] == [0, 3 * GIB]


def test_cpu_and_memory_sets_are_kept_apart_across_gaps_in_ids():
    topology = machine(
        {0: FakeNode(cores(0, 3), 3), 8: FakeNode(cores(3, 1)), 252: FakeNode((), 1)}
    )
    assert topology.cpu_nodes == (0, 8)
    assert topology.memory_nodes == (0, 252)
    assert topology.node(8).distances == {0: 21, 8: 10, 252: 21}


def test_a_node_counts_page_cache_as_free_but_not_the_kernel_reserve():
    zone = "Node {}, zone   Normal\n  pages free     9\n        high     {}\n   high:  77\n"
    topology = machine(
        {0: FakeNode(cores(0, 1), 8, free=1, cached=5), 1: FakeNode(cores(1, 1), 8, free=1)},
        {"proc/zoneinfo": zone.format(0, 100) + zone.format(0, 28) + zone.format(1, 0)},
    )
    reserve = 128 * os.sysconf("SC_PAGESIZE")
    assert [node.available_bytes for node in topology.nodes] == [6 * GIB - reserve, GIB]


def test_cgroup_v2_takes_the_tightest_ancestor_and_counts_cache_as_free():
    files = {
        "jobs/cpu.max": "250000 100000",
        "jobs/ours/cpu.max": "max 100000",
        "jobs/cpuset.cpus.effective": "1-2",
        "jobs/memory.max": 4 * GIB,
        "jobs/memory.current": 4 * GIB,
        "jobs/memory.stat": f"anon {GIB}\nactive_file {GIB}\ninactive_file {2 * GIB}",
        "jobs/ours/memory.max": "max",
        "jobs/ours/memory.high": 6 * GIB,
        "jobs/ours/memory.current": GIB,
    }
    topology = two_sockets(files=cgroup_v2(files))
    assert (topology.limits.cpus, topology.limits.cpu_quota) == ((1, 2), 2.5)
    assert (topology.limits.memory_limit_bytes, topology.headroom_bytes) == (4 * GIB, 3 * GIB)
    assert topology.limits.cgroup_version == 2


def test_a_container_that_also_mounts_the_hosts_cgroups_keeps_its_limits():
    files = {
        "proc/self/cgroup": "0::/",
        "proc/self/mountinfo": (
            "7 6 0:3 / /sys/fs/cgroup ro - cgroup2 cgroup rw\n"
            "8 6 0:3 /../.. /host/sys/fs/cgroup ro - cgroup2 cgroup2 rw"
        ),
        "sys/fs/cgroup/memory.max": GIB,
        "sys/fs/cgroup/cpu.max": "200000 100000",
    }
    limits = two_sockets(files=files).limits
    assert (limits.memory_limit_bytes, limits.cpu_quota) == (GIB, 2)


def test_the_host_applies_when_it_has_less_than_the_cgroup():
    topology = two_sockets(gibibytes=1, files=cgroup_v2({"jobs/memory.max": 100 * GIB}))
    assert topology.headroom_bytes == 2 * GIB


@pytest.mark.parametrize(
    ("limit", "quota", "expected"),
    [(2 * GIB, 150000, (GIB + GIB // 2, 1.5)), (9223372036854771712, -1, (None, None))],
)
def test_cgroup_v1_as_a_container_sees_it(limit, quota, expected):
    files = {
        "proc/self/cgroup": "5:memory:/docker/ab\n3:cpu,cpuacct:/docker/ab\n0::/",
        "proc/self/mountinfo": (
            "7 6 0:3 /docker/ab /sys/fs/cgroup/my\\040memory ro - cgroup cgroup rw,memory\n"
            "8 6 0:4 /docker/ab /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct"
        ),
        "sys/fs/cgroup/my memory/memory.limit_in_bytes": limit,
        "sys/fs/cgroup/my memory/memory.usage_in_bytes": 2 * GIB,
        "sys/fs/cgroup/my memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {3 << 29}",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": quota,
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
    }
    limits = two_sockets(files=files).limits
    assert (limits.memory_headroom_bytes, limits.cpu_quota) == expected


@pytest.mark.parametrize("files", [{}, {"sys/devices/system/cpu/online": "0-2"}])
def test_without_numa_files_the_machine_is_one_unbound_node(tmp_path, files):
    write_files(tmp_path, files)
    topology = read_topology(tmp_path)
    (node,) = topology.nodes
    assert len(node.cpus) == (3 if files else os.cpu_count())
    assert node.memory_bytes == psutil.virtual_memory().total
    (advice,) = advise(topology, binding_problem="not supported")
    assert "one unbound node" in advice.finding


def test_a_macs_efficiency_cores_get_no_threads_by_default(tmp_path, monkeypatch):
    def sysctlbyname(name, value, *_):
        assert name == b"hw.perflevel0.physicalcpu"
        value.contents.value = 6
        return 0

    system = SimpleNamespace(sysctlbyname=sysctlbyname)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: system)
    monkeypatch.setattr(os, "cpu_count", lambda: 10)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 10)
    (shard,) = choose_shards(Settings(), read_topology(tmp_path)).shards
    assert len(shard.cpus) == 6


def test_advice_names_only_what_is_observed():
    assert advise(two_sockets(), (0, 1, 4)) == ()
    slow = two_sockets(
        files={
            "proc/sys/kernel/numa_balancing": 1,
            "sys/kernel/mm/transparent_hugepage/enabled": "always madvise [never]",
            **cgroup_v2({"jobs/cpu.max": "200000 100000"}),
        }
    )
    commands = {each.topic: each.command for each in advise(slow, (0, 0, 1), "denied", "denied")}
    assert list(commands) == ["balancing", "huge_pages", "binding", "pinning", "quota", "threads"]
    assert "kernel.numa_balancing=0" in commands["balancing"]
    assert "quota" not in [each.topic for each in advise(slow, (0, 1))]


@settings(derandomize=True)
@given(st.sets(st.integers(0, 40)))
def test_id_lists_round_trip(ids):
    assert parse_ids(format_ids(ids)) == tuple(sorted(ids))
