"""Turn the `nodes`, `threads` and `cpus` settings into shards."""

from collections import Counter
from dataclasses import dataclass
from itertools import cycle, islice

from numadeck.errors import SettingsError
from numadeck.hardware.kernel_files import format_ids
from numadeck.hardware.machine import Topology
from numadeck.planning.plan import Shard
from numadeck.settings import Settings

MAX_THREADS = 4096


@dataclass(frozen=True, slots=True)
class ShardChoice:
    shards: tuple[Shard, ...]
    nodes_reason: str
    threads_reason: str


@dataclass(frozen=True, slots=True)
class _NodeCpus:
    """A node's allowed CPUs, best first: fast cores, efficiency cores, then SMT siblings."""

    ranked: tuple[int, ...]
    fast: int
    cores: int

    @property
    def preferred(self) -> int:
        return self.fast or self.cores

    def crowding(self, threads: int) -> tuple[int, float]:
        """Lower means that this node is a better home for one more thread."""
        tiers = (self.fast, self.cores, len(self.ranked))
        tier = sum(threads >= size for size in tiers)
        return tier, threads / tiers[min(tier, 2)]


def choose_shards(settings: Settings, topology: Topology) -> ShardChoice:
    for node in settings.nodes:
        _require_usable(node, topology)
    wanted = max(settings.threads or 0, len(settings.nodes), sum(map(len, settings.cpus)))
    if wanted > MAX_THREADS or (settings.threads is not None and settings.threads < 1):
        raise SettingsError(
            f"{wanted:,} threads cannot be used.",
            f"Choose from 1 to {MAX_THREADS:,}.",
            setting="threads",
        )
    if settings.cpus:
        return _listed_shards(settings, topology)

    cpus = {node: _rank_cpus(node, topology) for node in topology.cpu_nodes}
    nodes, nodes_reason = (
        (settings.nodes, "chosen explicitly") if settings.nodes else _default_nodes(settings, cpus)
    )
    threads, threads_reason = _thread_count(settings, topology, [cpus[n] for n in set(nodes)])
    if threads < len(nodes) and settings.nodes:
        threads, threads_reason = len(nodes), f"raised from {threads}: each shard needs a thread"
    elif threads < len(nodes):
        roomiest = sorted(nodes, key=lambda node: -topology.node(node).memory_bytes)
        nodes, nodes_reason = tuple(sorted(roomiest[:threads])), "one node for each thread"

    repeats = Counter(nodes)
    counts = repeats.copy()
    for _ in range(threads - len(nodes)):
        counts[min(counts, key=lambda node: cpus[node].crowding(counts[node]))] += 1
    groups = {
        node: iter(_divide_cpus(cpus[node].ranked, counts[node], repeats[node])) for node in repeats
    }
    shards = tuple(_shard(node, next(groups[node]), topology) for node in nodes)
    return ShardChoice(shards, nodes_reason, threads_reason)


def describe_shards(shards: tuple[Shard, ...]) -> str:
    """Such as "2 nodes", or "2 shards on 1 node" when an id repeats."""
    count = len({shard.node for shard in shards})
    nodes = f"{count} node{'s' if count > 1 else ''}"
    return nodes if count == len(shards) else f"{len(shards)} shards on {nodes}"


def _shard(node: int, cpus: tuple[int, ...], topology: Topology) -> Shard:
    def remoteness(other: int) -> tuple[int, int]:
        return topology.distance(node, other), -topology.node(other).memory_bytes

    usable = topology.memory_nodes
    return Shard(node, node if node in usable else min(usable, key=remoteness, default=node), cpus)


def _require_usable(node: int, topology: Topology) -> None:
    if node in topology.cpu_nodes:
        return
    if all(known.id != node for known in topology.nodes):
        cause = f"This machine has no NUMA node {node}."
    elif topology.node(node).cores:
        cause = f"This process may not use the CPUs of node {node}."
    else:
        cause = f"Node {node} has no CPUs."
    raise SettingsError(
        cause, f"Choose nodes from {', '.join(map(str, topology.cpu_nodes))}.", setting="nodes"
    )


def _rank_cpus(node: int, topology: Topology) -> _NodeCpus:
    allowed = set(topology.limits.cpus)
    cache_of = {cpu: index for index, cache in enumerate(topology.caches) for cpu in cache.cpus}
    taken: Counter[tuple[int | None, bool]] = Counter()
    ranks = []
    for core in topology.node(node).cores:
        siblings = [cpu for cpu in core.cpus if cpu in allowed]
        # A few threads should span the caches: each cache has its own link to memory.
        group = cache_of.get(core.cpus[0]), core.efficient
        taken[group] += bool(siblings)
        ranks += [(order, core.efficient, taken[group], cpu) for order, cpu in enumerate(siblings)]
    firsts = [efficient for order, efficient, _, _ in ranks if order == 0]
    return _NodeCpus(tuple(rank[-1] for rank in sorted(ranks)), firsts.count(False), len(firsts))


def _default_nodes(settings: Settings, cpus: dict[int, _NodeCpus]) -> tuple[tuple[int, ...], str]:
    fast = tuple(node for node, own in cpus.items() if own.fast)
    if 0 < len(fast) < len(cpus) and (settings.threads or 0) <= sum(c.fast for c in cpus.values()):
        return fast, "every node with fast cores"
    return tuple(cpus), f"{'every' if len(cpus) > 1 else 'the only'} node with usable CPUs"


def _thread_count(settings: Settings, topology: Topology, cpus: list[_NodeCpus]) -> tuple[int, str]:
    if settings.threads is not None:
        return settings.threads, "chosen explicitly"
    cores, quota = sum(own.preferred for own in cpus), topology.limits.cpu_quota
    if quota is not None and quota < cores:
        return max(1, int(quota)), f"the CPU quota is {quota:g}"
    kind = "fast physical" if any(0 < own.fast < own.cores for own in cpus) else "physical"
    reason = f"one for each {kind} core"
    if len(topology.limits.cpus) < sum(len(node.cpus) for node in topology.nodes):
        reason += f" among the allowed CPUs {format_ids(topology.limits.cpus)}"
    return cores, reason


def _divide_cpus(ranked: tuple[int, ...], threads: int, shards: int) -> list[tuple[int, ...]]:
    chosen = sorted(islice(cycle(ranked), threads))
    bounds = [-(-threads * shard // shards) for shard in range(shards + 1)]
    return [tuple(chosen[bounds[shard] : bounds[shard + 1]]) for shard in range(shards)]


def _listed_shards(settings: Settings, topology: Topology) -> ShardChoice:
    listed = [cpu for cpus in settings.cpus for cpu in cpus]
    if not all(settings.cpus):
        raise SettingsError(
            "A CPU list is empty.", "Give each node at least one CPU.", setting="cpus"
        )
    if unusable := set(listed).difference(topology.limits.cpus):
        raise SettingsError(
            f"This process cannot use CPU {format_ids(unusable)}.",
            f"Choose CPUs from {format_ids(topology.limits.cpus)}.",
            setting="cpus",
        )
    if settings.threads not in (None, len(listed)):
        raise SettingsError(
            f"threads is {settings.threads}, but the CPU lists name {len(listed)}.",
            "Leave threads out: each listed CPU gets one thread.",
            setting="threads",
        )
    node_of = {cpu: node.id for node in topology.nodes for cpu in node.cpus}
    nodes = settings.nodes or tuple(node_of[cpus[0]] for cpus in settings.cpus)
    if len(nodes) != len(settings.cpus):
        raise SettingsError(
            f"nodes has {len(nodes)} entries, but cpus has {len(settings.cpus)}.",
            "Give one CPU list for each entry of nodes.",
            setting="cpus",
        )
    shards = []
    for node, cpus in zip(nodes, settings.cpus, strict=True):
        if strays := [cpu for cpu in cpus if node_of[cpu] != node]:
            raise SettingsError(
                f"CPU {format_ids(strays)} is not on node {node}.",
                f"Give each node a list of its own; node {node} has CPUs "
                f"{format_ids(topology.node(node).cpus)}.",
                setting="cpus",
            )
        shards.append(_shard(node, cpus, topology))
    nodes_reason = "chosen explicitly" if settings.nodes else "the nodes of the listed CPUs"
    return ShardChoice(tuple(shards), nodes_reason, "one for each listed CPU")
