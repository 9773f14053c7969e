import numpy as np
import psutil
import pytest

from numadeck.hardware import memory_sampler
from numadeck.hardware.memory_sampler import MemorySampler, read_numa_maps
from numadeck.hardware.topology import read_topology
from tests.planning.machines import two_sockets, write_files

MAPS = """\
55d0 default file=/opt/N1=9/python mapped=100 N0=100 kernelpagesize_kB=4
7f00 bind:1 anon=812 dirty=812 N0=412 N1=512 kernelpagesize_kB=4
7f10 bind:1 file=/anon_hugepage huge anon=2 N1=2 kernelpagesize_kB=2048
7ffe default"""


def test_samples_follow_real_allocations():
    sampler = MemorySampler(read_topology())
    before = sum(sampler.sample().values())
    block = np.ones(64 << 20, np.uint8)
    assert sum(sampler.sample().values()) - before == pytest.approx(block.size, rel=0.1)


def test_several_nodes_share_the_resident_size_as_the_kernel_says(tmp_path):
    write_files(tmp_path, {"proc/self/numa_maps": MAPS})
    assert read_numa_maps(tmp_path) == {0: 2 << 20, 1: 6 << 20}
    sample = MemorySampler(two_sockets(), tmp_path).sample()
    assert sample[1] == pytest.approx(3 * sample[0], abs=3)
    assert sum(sample.values()) == pytest.approx(psutil.Process().memory_info().rss, rel=0.02)


def test_slow_walks_are_rationed_however_fast_memory_grows(monkeypatch):
    clock = {"now": 1000.0, "walking": 0.0}

    def walk(root):
        clock["walking"] += 0.02
        return {0: 1}

    monkeypatch.setattr(memory_sampler, "read_numa_maps", walk)
    monkeypatch.setattr(memory_sampler.time, "monotonic", lambda: clock["now"])
    monkeypatch.setattr(memory_sampler.time, "thread_time", lambda: clock["walking"])
    sampler, held = MemorySampler(two_sockets()), []
    for _ in range(40):
        held.append(np.ones(2 << 20, np.uint8))
        sampler.sample()
        clock["now"] += 0.25
    assert 0.02 < clock["walking"] < 0.01 * 10
