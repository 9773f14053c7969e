import mmap
from types import SimpleNamespace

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
    # Fresh pages: malloc may hand out freed ones, which are resident already.
    block = np.frombuffer(mmap.mmap(-1, 64 << 20), np.uint8)
    block[:] = 1
    assert sum(sampler.sample().values()) - before == pytest.approx(block.size, rel=0.1)


def test_several_nodes_share_the_resident_size_as_the_kernel_says(tmp_path):
    write_files(tmp_path, {"proc/self/numa_maps": MAPS})
    assert read_numa_maps(tmp_path) == {0: 2 << 20, 1: 6 << 20}
    sample = MemorySampler(two_sockets(), tmp_path).sample()
    assert sample[1] == pytest.approx(3 * sample[0], abs=3)
    assert sum(sample.values()) == pytest.approx(psutil.Process().memory_info().rss, rel=0.02)


@pytest.mark.parametrize(
    ("growth", "least", "most"), [(0, 1, 1), (2 << 20, 2, 3), (1 << 30, 10, 25)]
)
def test_slow_walks_are_rationed_and_hurry_only_for_a_load(monkeypatch, growth, least, most):
    state = SimpleNamespace(now=1000.0, walks=0, rss=1 << 30)

    def walk(root):
        state.walks += 1
        return {0: 1}

    clock = SimpleNamespace(monotonic=lambda: state.now, thread_time=lambda: 0.02 * state.walks)
    monkeypatch.setattr(memory_sampler, "read_numa_maps", walk)
    monkeypatch.setattr(memory_sampler, "time", clock)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda process: state)
    sampler = MemorySampler(two_sockets())
    for _ in range(40):
        assert sampler.sample() == {0: state.rss, 1: 0}
        state.now, state.rss = state.now + 0.25, state.rss + growth
    assert least <= state.walks <= most
