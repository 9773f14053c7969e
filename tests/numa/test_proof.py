"""The proof and the probe on this machine's own kernel."""

import ctypes
import json
import mmap
import platform
import subprocess
import sys

import pytest

from numadeck.backends.native.backend import NativeBackend
from numadeck.backends.native.bandwidth import probe_bandwidth
from numadeck.errors import CancelledError, FitError
from numadeck.hardware.topology import read_topology
from numadeck.monitor import Monitor
from tests.numa.guest import REPOSITORY
from tests.numa.guest_job import fill_context, plan_load
from tests.numa.models import write_models
from tests.planning.machines import two_sockets

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's NUMA calls")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_models(tmp_path_factory.mktemp("models")) / "dense"


@pytest.fixture
def backend(model):
    node = read_topology().cpu_nodes[0]
    backend = NativeBackend(plan_load(model, nodes=(node, node), threads=2)[0], Monitor())
    if backend.binding_problem:
        pytest.skip(f"memory cannot be bound here: {backend.binding_problem}")
    yield backend
    backend.close()


def test_the_kernel_confirms_the_plan_as_the_context_fills(backend):
    empty = backend.prove_placement()
    assert empty.proven, empty.problems
    assert empty.cache.placed_share < 1
    fill_context(backend)
    full = backend.prove_placement()
    assert full.proven, full.problems
    assert full.summary.startswith("2 shards on 1 node: 100.0%")
    assert full.cache.placed_bytes == sum(backend.plan.cache.shard_bytes)
    assert [each.residency.placed_bytes for each in full.by_weight] == [
        sum(weight.shard_bytes) for weight in backend.plan.weights
    ]


def test_pages_that_are_gone_fail_the_proof(backend):
    weights = [region for region in backend.regions() if region.kind == "weights"]
    largest = max(weights, key=lambda region: region.size)
    start = largest.address + -largest.address % mmap.PAGESIZE
    size = largest.size - mmap.PAGESIZE - largest.size % mmap.PAGESIZE
    span = ctypes.c_void_p(start), ctypes.c_size_t(size)
    assert ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED) == 0
    placement = backend.prove_placement()
    assert not placement.proven
    assert "is not in memory" in placement.problems[0]
    assert [each.name for each in placement.by_weight if each.residency.placed_share < 1] == [
        largest.name
    ]


@pytest.mark.skipif(platform.machine() not in ("x86_64", "aarch64"), reason="unknown call numbers")
def test_denied_numa_calls_run_unbound_and_say_so(model):
    command = [sys.executable, "-m", "tests.numa.denied_job", model]
    seen = json.loads(subprocess.check_output(command, cwd=REPOSITORY, timeout=120))
    free = NativeBackend(plan_load(model)[0], Monitor())
    assert seen["digest"] == fill_context(free)
    free.close()
    assert any("not bound" in warning for warning in seen["warnings"])
    placement = seen["placement"]
    assert (placement["proven"], placement["measured"]) == (False, False)
    assert "not bound" in placement["problems"][0]
    assert placement["weights"]["resident"] == {}
    assert "binding" in seen["advice"]
    assert seen["bandwidth"] > 0


def test_the_probe_reads_every_link_at_a_possible_speed():
    topology = read_topology()
    bandwidth = probe_bandwidth(topology, Monitor(), 16 << 20)
    assert len(bandwidth.links) == len(topology.cpu_nodes) * len(topology.memory_nodes)
    assert all(1e6 < link.bytes_per_second < 1e14 for link in bandwidth.links)


def test_the_probe_can_be_cancelled_and_never_fills_a_node():
    monitor = Monitor()
    monitor.cancel()
    with pytest.raises(CancelledError):
        probe_bandwidth(read_topology(), monitor)
    with pytest.raises(FitError, match="Unload the model"):
        probe_bandwidth(two_sockets(gibibytes=0.01), Monitor())
