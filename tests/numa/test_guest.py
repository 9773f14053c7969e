"""Placement under a real multi-node kernel. Each layout boots once."""

import json
from collections import Counter

import msgspec
import pytest

from numadeck.hardware.machine import Limits, Topology
from numadeck.planning.ceiling import Bandwidth
from numadeck.planning.placement import Placement
from numadeck.planning.plan import LoadPlan
from tests.numa.guest import LAYOUTS, run_in_guest
from tests.numa.guest_job import MODELS, PLACEMENTS
from tests.numa.models import write_models

pytestmark = pytest.mark.numa

MEMORY_NODES = {"two": [0, 1], "four": [0, 1, 2, 3], "lopsided": [0, 0]}


def typed(value, kind):
    return msgspec.convert(value, kind, str_keys=True)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return write_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module", params=LAYOUTS, ids="{}_layout".format)
def layout(request):
    return request.param


@pytest.fixture(scope="module")
def seen(layout, models, tmp_path_factory):
    folder = tmp_path_factory.mktemp(layout)
    (folder / "models").symlink_to(models)
    run_in_guest(layout, "tests.numa.guest_job", folder)
    return json.loads((folder / "seen.json").read_text())


@pytest.fixture(params=[(model, each) for model in MODELS for each in PLACEMENTS], ids="-".join)
def case(request):
    return request.param


@pytest.fixture
def run(seen, case):
    return seen[case[0]][case[1]]


def test_the_topology_is_the_one_that_was_booted(layout, seen):
    nodes = typed(seen["topology"], Topology).nodes
    assert [node.cpus for node in nodes] == [node.cpus for node in LAYOUTS[layout]]
    for node, booted in zip(nodes, LAYOUTS[layout], strict=True):
        assert 0.8 * booted.megabytes <= node.memory_bytes >> 20 <= booted.megabytes
    assert set(map(int, seen["sample"])) == {node.id for node in nodes if node.memory_bytes}


def test_weights_and_cache_are_on_their_planned_nodes(layout, run):
    plan, placement = typed(run["plan"], LoadPlan), typed(run["placement"], Placement)
    assert [shard.memory_node for shard in plan.shards] == MEMORY_NODES[layout]
    weights, cache = Counter(), Counter()
    for index, shard in enumerate(plan.shards):
        weights[shard.memory_node] += sum(weight.shard_bytes[index] for weight in plan.weights)
        cache[shard.memory_node] += plan.cache.shard_bytes[index]
    for planned, found in (weights, placement.weights), (cache, placement.cache):
        assert found.placed_bytes >= 0.99 * planned.total()
        for node, size in planned.items():
            assert found.resident[node] >= 0.99 * size > 0
    assert placement.scratch.misplaced_bytes == 0 < placement.scratch.placed_bytes
    assert placement.proven, placement.problems

    for node, size in (weights + cache).items():
        mapped = run["numa_maps"][str(node)]
        assert mapped[str(node)] >= 0.99 * max(size, sum(mapped.values()))


def test_every_cpu_has_a_worker_pinned_within_its_node(layout, run):
    workers = typed(run["placement"], Placement).workers
    assert [(worker.node, worker.allowed_cpus) for worker in workers] == [
        (index, (cpu,)) for index, node in enumerate(LAYOUTS[layout]) for cpu in node.cpus
    ]
    # The first worker is the calling thread, which is pinned only while a step runs.
    assert all([worker.planned_cpu] in run["affinities"] for worker in workers[1:])


def test_logits_equal_a_one_node_run(seen, case, run):
    assert run["digest"] == seen[case[0]]["one_node"]["digest"]


@pytest.mark.parametrize("model", MODELS)
def test_page_cache_on_another_node_does_not_attract_the_weights(layout, seen, model):
    cached = seen[model]["page_cache"]
    if layout != "lopsided":  # There the last CPU has no memory to leave the cache in.
        assert cached[str(len(LAYOUTS[layout]) - 1)] >= 0.9 * sum(cached.values())
    weights = typed(seen[model]["one_node"]["placement"], Placement).weights
    assert weights.resident == weights.planned
    assert list(weights.resident) == [0]


def test_a_mirror_that_overflows_one_node_is_refused_before_allocation(seen):
    overflow = seen["overflow"]
    assert overflow["refusal"].startswith(f"FitError: Node {overflow['node']} needs")
    assert "placement split" in overflow["refusal"]
    assert overflow["growth"] < 32 << 20


def test_bandwidth_is_read_from_every_node_to_every_memory(layout, seen):
    bandwidth, nodes = typed(seen["bandwidth"], Bandwidth), list(enumerate(LAYOUTS[layout]))
    assert [(link.cpu_node, link.memory_node) for link in bandwidth.links] == [
        (reader, home) for reader, a in nodes if a.cpus for home, b in nodes if b.megabytes
    ]
    assert min(link.bytes_per_second for link in bandwidth.links) > 0
    assert bandwidth.problem is None


def test_a_real_cgroup_bounds_the_threads_and_its_page_cache_counts_as_free(seen):
    limits = typed(seen["cgroup"]["limits"], Limits)
    assert (limits.cpus, limits.cpu_quota, limits.memory_limit_bytes) == ((1, 2, 3), 2.5, 64 << 20)
    assert seen["cgroup"]["used"] > 40 << 20
    assert limits.memory_headroom_bytes > 48 << 20
    cpus = [cpu for shard in seen["cgroup"]["cpus"] for cpu in shard]
    assert len(cpus) == 2
    assert set(cpus) < {1, 2, 3}
