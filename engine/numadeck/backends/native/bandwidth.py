"""Measure read speed from each node's CPUs to each node's memory."""

from numadeck import _native
from numadeck.errors import FitError
from numadeck.hardware.machine import Topology
from numadeck.monitor import Monitor
from numadeck.planning.ceiling import Bandwidth, Link
from numadeck.planning.plan import Shard
from numadeck.planning.shards import choose_shards
from numadeck.settings import Settings
from numadeck.units import format_bytes

_STAGE = "Measuring memory bandwidth"
_LEAST_BYTES = 32 << 20
_USUAL_BYTES = 256 << 20
_CACHE_MULTIPLE = 8  # A smaller buffer would measure the cache.


def probe_bandwidth(topology: Topology, monitor: Monitor, size: int | None = None) -> Bandwidth:
    """Read with each node's default threads. `size` fixes the bytes that each reads."""
    readers = choose_shards(Settings(), topology).shards
    routes = [
        Shard(node, memory_node, choose_shards(Settings(nodes=(node,)), topology).shards[0].cpus)
        for node in topology.cpu_nodes
        for memory_node in topology.memory_nodes
    ]
    trials: list[tuple[Shard, ...]] = [(route,) for route in routes]
    if readers not in trials:
        trials.append(readers)
    rates = {}
    for done, trial in enumerate(trials):
        monitor.check()
        monitor.progress(_STAGE, done, len(trials), "steps")
        shards = [(shard.memory_node, list(shard.cpus)) for shard in trial]
        rates[trial] = _native.read_bandwidth(shards, size or _buffer_bytes(trial, topology))
    monitor.progress(_STAGE, len(trials), len(trials), "steps")

    problem = None
    if len(topology.memory_nodes) > 1 and (
        denial := _native.binding_problem(topology.memory_nodes[0])
    ):
        problem = (
            f"Memory cannot be bound ({denial}), so the readings may not be of the node named."
        )
        monitor.warn(problem)
    links = tuple(
        Link(route.node, route.memory_node, len(route.cpus), rates[route,]) for route in routes
    )
    return Bandwidth(links, rates[readers], problem)


def _buffer_bytes(trial: tuple[Shard, ...], topology: Topology) -> int:
    """Well beyond the readers' caches, yet within half of what is free."""
    cached = max(
        sum(cache.size_bytes for cache in topology.caches if set(cache.cpus) & set(shard.cpus))
        for shard in trial
    )
    homes = [shard.memory_node for shard in trial]
    room = min(
        topology.headroom_bytes // len(trial),
        *(topology.node(home).available_bytes // homes.count(home) for home in homes),
    )
    if room // 2 < _LEAST_BYTES:
        raise FitError(
            f"Measuring bandwidth needs {format_bytes(2 * _LEAST_BYTES)} free on each node, "
            f"but one has {format_bytes(room)}.",
            "Unload the model or free some memory.",
        )
    return min(max(_USUAL_BYTES, _CACHE_MULTIPLE * cached), room // 2) >> 20 << 20
