"""The decode speed that memory allows a plan."""

from collections import defaultdict

import msgspec

from numadeck.planning.parts import shard_parts
from numadeck.planning.plan import LoadPlan
from numadeck.planning.traffic import Flow, Traffic


class Link(msgspec.Struct, frozen=True):
    """One cell of the heat map: a node's CPUs reading one node's memory, alone."""

    cpu_node: int
    memory_node: int
    threads: int
    bytes_per_second: float


class Bandwidth(msgspec.Struct, frozen=True):
    links: tuple[Link, ...]
    total_bytes_per_second: float  # Every node at once, each from its nearest memory.
    problem: str | None = None  # Set when memory could not be bound, which blurs the links.
    devices: dict[str, float] = {}  # How fast each accelerator reads its own memory.


class Ceiling(msgspec.Struct, frozen=True):
    tokens_per_second: float
    bytes_per_token: int
    bottleneck: str  # A phrase, such as "node 1 reading the memory of node 0".

    @property
    def bytes_per_second(self) -> float:
        return self.tokens_per_second * self.bytes_per_token


def decode_ceiling(plan: LoadPlan, traffic: Traffic, bandwidth: Bandwidth) -> Ceiling | None:
    """None when the plan runs on a device, or on nodes, that were not measured.

    Machines and their accelerators take turns, so their times add up.
    """
    places, ceilings = [(part.host, part.device) for part in shard_parts(plan)], []
    limits = {share.host: share.read_limit for share in plan.shares}
    for host, device in dict.fromkeys(places):
        flows = [flow for flow in traffic.flows if places[flow.shard] == (host, device)]
        size = sum(flow.weight_bytes + flow.cache_bytes for flow in flows)
        if not size:
            continue
        if host:
            rate = limits[host] if device == "cpu" else None
            ceiling = Ceiling(rate / size, size, f"the memory of {host}") if rate else None
        elif device == "cpu":
            ceiling = _host_ceiling(plan, flows, bandwidth)
        else:
            rate = bandwidth.devices.get(device)
            ceiling = Ceiling(rate / size, size, f"the memory of {device}") if rate else None
        if ceiling is None:
            return None
        ceilings.append(ceiling)
    if len(ceilings) < 2:
        return next(iter(ceilings), None)
    seconds = sum(1 / each.tokens_per_second for each in ceilings)
    slowest = min(ceilings, key=lambda each: each.tokens_per_second)
    bottleneck = f"{slowest.bottleneck}, for {1 / slowest.tokens_per_second / seconds:.0%} of it"
    return Ceiling(1 / seconds, sum(each.bytes_per_token for each in ceilings), bottleneck)


def host_ceiling(plan: LoadPlan, traffic: Traffic, bandwidth: Bandwidth) -> Ceiling | None:
    """Of what the plan reads from the host's memory alone."""
    is_here = [part.device == "cpu" and not part.host for part in shard_parts(plan)]
    flows = [flow for flow in traffic.flows if is_here[flow.shard]]
    return _host_ceiling(plan, flows, bandwidth)


def _host_ceiling(plan: LoadPlan, flows: list[Flow], bandwidth: Bandwidth) -> Ceiling | None:
    """A token takes as long as the busiest of three resources: a node's CPUs, which read their
    links one after another; a node's memory, at the best rate that any reader got; the machine."""
    rates = {(link.cpu_node, link.memory_node): link.bytes_per_second for link in bandwidth.links}
    routes: dict[tuple[int, int], int] = defaultdict(int)
    for flow in flows:
        route = plan.shards[flow.shard].node, flow.memory_node
        routes[route] += flow.weight_bytes + flow.cache_bytes
    if not routes or not routes.keys() <= rates.keys():
        return None
    total = sum(routes.values())
    whole = total / bandwidth.total_bytes_per_second, "the memory bandwidth of the machine"
    if not plan.abilities.places_memory or len(rates) == 1:
        return Ceiling(1 / whole[0], total, whole[1])

    limits = []
    for node in sorted({memory for _, memory in routes}):
        served = sum(size for (_, memory), size in routes.items() if memory == node)
        best = max(rate for (_, memory), rate in rates.items() if memory == node)
        limits.append((served / best, f"the memory of node {node}"))
    for node in sorted({cpus for cpus, _ in routes}):
        times = {route[1]: routes[route] / rates[route] for route in routes if route[0] == node}
        slowest = max(times, key=times.__getitem__)
        source = "its own memory" if slowest == node else f"the memory of node {slowest}"
        limits.append((sum(times.values()), f"node {node} reading {source}"))
    seconds, bottleneck = max([*limits, whole], key=lambda limit: limit[0])
    return Ceiling(1 / seconds, total, bottleneck)
