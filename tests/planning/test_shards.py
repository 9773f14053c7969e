import pytest

from numadeck.errors import SettingsError
from numadeck.planning.plan import Shard
from numadeck.planning.shards import choose_shards, describe_shards
from numadeck.settings import Settings
from tests.planning.machines import FakeNode, cgroup_v2, cores, machine, two_sockets

CPU = "sys/devices/system/cpu/cpu"
LOPSIDED = {0: FakeNode(cores(0, 3), 3), 2: FakeNode(cores(3, 1)), 5: FakeNode((), 1)}


def cpus_of(topology, **settings):
    return [shard.cpus for shard in choose_shards(Settings(**settings), topology).shards]


def test_the_default_is_one_thread_for_each_physical_core_of_every_node():
    choice = choose_shards(Settings(), two_sockets(2))
    assert choice.shards == (Shard(0, 0, (0, 1)), Shard(1, 1, (2, 3)))
    assert choice.threads_reason == "one for each physical core"
    assert describe_shards(choice.shards) == "2 nodes"


@pytest.mark.parametrize(
    "files",
    [
        {"sys/devices/cpu_atom/cpus": "4-5"},
        {f"{CPU}{cpu}/cpu_capacity": 1024 if cpu < 4 else 446 for cpu in range(6)},
        {
            f"{CPU}{cpu}/cpufreq/cpuinfo_max_freq": kilohertz
            for cpu, kilohertz in enumerate([5100, 5100, 4900, 4900, 3300, 3300])
        },
    ],
)
def test_efficiency_cores_come_after_fast_ones_and_siblings_last(files):
    topology = machine({0: FakeNode(((0, 1), (2, 3), (4,), (5,)), 8)}, files)
    assert cpus_of(topology) == [(0, 2)]
    assert "fast" in choose_shards(Settings(), topology).threads_reason
    assert cpus_of(topology, threads=4) == [(0, 2, 4, 5)]
    assert cpus_of(topology, threads=7) == [(0, 0, 1, 2, 3, 4, 5)]


def test_a_few_threads_span_the_caches():
    files = {}
    for first in (0, 4):
        files[f"{CPU}{first}/cache/index3/level"] = 3
        files[f"{CPU}{first}/cache/index3/shared_cpu_list"] = f"{first}-{first + 3}"
    assert cpus_of(machine({0: FakeNode(cores(0, 8), 8)}, files), threads=4) == [(0, 1, 4, 5)]


def test_defaults_stay_within_a_cpuset():
    status = "Cpus_allowed_list:\t5-6,13,15\nMems_allowed_list:\t0"
    choice = choose_shards(Settings(), two_sockets(files={"proc/self/status": status}))
    assert choice.shards == (Shard(1, 0, (5, 6, 15)),)
    assert "5-6,13,15" in choice.threads_reason


@pytest.mark.parametrize(("quota", "expected"), [(450, [(0, 1), (4, 5)]), (50, [(0,)])])
def test_defaults_stay_within_a_quota(quota, expected):
    topology = two_sockets(files=cgroup_v2({"jobs/cpu.max": f"{quota}000 100000"}))
    assert cpus_of(topology) == expected
    assert "quota" in choose_shards(Settings(), topology).threads_reason


def test_a_node_without_memory_uses_the_nearest():
    assert choose_shards(Settings(), machine(LOPSIDED)).shards == (
        Shard(0, 0, (0, 1, 2)),
        Shard(2, 0, (3,)),
    )
    nearer = machine(LOPSIDED, {"sys/devices/system/node/node2/distance": "21 10 12"})
    assert choose_shards(Settings(), nearer).shards[1].memory_node == 5


def test_threads_follow_the_size_of_unequal_nodes():
    topology = machine({0: FakeNode(cores(0, 12), 8), 1: FakeNode(cores(12, 4), 8)})
    for threads, counts in {2: [1, 1], 8: [6, 2], 16: [12, 4], 32: [24, 8]}.items():
        assert list(map(len, cpus_of(topology, threads=threads))) == counts


def test_repeated_ids_make_shards_that_share_the_node():
    topology = two_sockets(3)
    assert cpus_of(topology, nodes=(0, 1, 0)) == [(0, 1), (3, 4, 5), (2,)]
    choice = choose_shards(Settings(nodes=(0, 0), threads=1), topology)
    assert [shard.cpus for shard in choice.shards] == [(0,), (1,)]
    assert "raised from 1" in choice.threads_reason
    assert describe_shards(choice.shards) == "2 shards on 1 node"


def test_listed_cpus_are_taken_as_they_are():
    choice = choose_shards(Settings(cpus=((12, 5), (1, 1))), two_sockets())
    assert choice.shards == (Shard(1, 1, (12, 5)), Shard(0, 0, (1, 1)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"nodes": (1,)}, "no NUMA node 1. Choose nodes from 0."),
        ({"nodes": (5,)}, "Node 5 has no CPUs"),
        ({"nodes": (2,)}, "may not use the CPUs of node 2"),
        ({"cpus": ((0, 9),)}, "cannot use CPU 9. Choose CPUs from 0-2"),
        ({"cpus": ((),)}, "empty"),
        ({"nodes": (0, 0), "cpus": ((0,),)}, "one CPU list for each"),
        ({"threads": 3, "cpus": ((0,),)}, "threads is 3"),
        ({"threads": 10**9}, "from 1 to 4,096"),
    ],
)
def test_impossible_choices_say_what_is_possible(settings, message):
    topology = machine(LOPSIDED, {"proc/self/status": "Cpus_allowed_list:\t0-2"})
    with pytest.raises(SettingsError, match=message):
        choose_shards(Settings(**settings), topology)


def test_a_cpu_of_another_node_is_refused():
    with pytest.raises(SettingsError, match="CPU 4 is not on node 0"):
        choose_shards(Settings(nodes=(0,), cpus=((0, 4),)), two_sockets())
