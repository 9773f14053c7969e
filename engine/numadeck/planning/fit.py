"""Whether a plan fits each node, the host, its control group and its device."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import msgspec
from msgspec.structs import replace

from numadeck.architectures.program import Program
from numadeck.hardware.devices import HOST, ResolvedDevice
from numadeck.hardware.machine import Topology
from numadeck.planning.executors import executor_named
from numadeck.planning.plan import LoadPlan
from numadeck.settings import BackendName
from numadeck.units import format_bytes

# What the tokenizer, logits and sampler add for each token of the vocabulary. benchmarks/numa.py
# holds this against a measured peak.
_BYTES_PER_TOKEN = 520
_CROSSING_BYTES = 16  # For each value of a batch's hidden states: the rows that wait on the host.

_Needs = tuple[Counter[int], Counter[int], Counter[int]]  # Weights, KV cache and scratch, by node.


class Credit(msgspec.Struct, frozen=True):
    """Memory that comes free because the loaded model is about to be replaced."""

    node_bytes: dict[int, int] = {}
    device_bytes: dict[str, int] = {}
    hosts: dict[str, "Credit"] = {}

    def on(self, host: str) -> "Credit":
        return self.hosts.get(host, Credit()) if host else self

    def __add__(self, other: "Credit") -> "Credit":
        nodes, devices = Counter(self.node_bytes), Counter(self.device_bytes)
        nodes.update(other.node_bytes)
        devices.update(other.device_bytes)
        hosts = {host: self.on(host) + other.on(host) for host in self.hosts | other.hosts}
        return Credit(dict(nodes), dict(devices), hosts)


class Pool(msgspec.Struct, frozen=True):
    """One bar of the fit display: a node's memory, a device's, or the whole host's."""

    label: str
    node: int | None
    weight_bytes: int
    cache_bytes: int
    scratch_bytes: int
    headroom_bytes: int  # Includes the credit.
    total_bytes: int
    device: str = ""  # An accelerator's name.
    host: str = ""  # Another machine, if it is there.

    @property
    def needed_bytes(self) -> int:
        return self.weight_bytes + self.cache_bytes + self.scratch_bytes

    @property
    def fits(self) -> bool:
        return self.needed_bytes <= self.headroom_bytes


class Fit(msgspec.Struct, frozen=True):
    """What a plan and its draft need with their caches full, against the memory they run in.

    A divided plan's figures are sums over its memories, each of which must fit.
    """

    fits: bool
    peak_bytes: int  # The sum of the next four.
    weight_bytes: int
    cache_bytes: int
    scratch_bytes: int
    base_bytes: int  # The process itself; 0 on an accelerator.
    headroom_bytes: int  # Includes the credit.
    limited_by: Literal["host", "cgroup", "device"]
    pools: tuple[Pool, ...]
    problems: tuple[str, ...]  # One sentence for each shortage.

    @property
    def model_bytes(self) -> int:
        """The peak without the process itself, which several models share."""
        return self.peak_bytes - self.base_bytes


def credit_for(
    plan: LoadPlan, resident: Mapping[int, int], draft: LoadPlan | None = None
) -> Credit:
    """What unloading `plan` frees, given this process's resident bytes on each node.

    On the host, KV cache that was never used holds no pages, so the plan alone would promise too
    much. An accelerator allocates all of it at once.
    """
    if plan.shares:  # Of a host's memory, only the weights are sure to be resident.
        hosts = {
            each.host: credit_for(each.plan, _node_needs(_by_memory(each.plan).get("cpu", []))[0])
            for each in plan.shares[:-1]
        }
        return credit_for(plan.own, resident, draft) + Credit(hosts=hosts)
    groups = _by_memory(plan, draft)
    on_host = groups.pop("cpu", [])
    devices = {name: sum(e.total() for e in _node_needs(own)[:2]) for name, own in groups.items()}
    planned = sum(_node_needs(on_host), Counter[int]())
    if on_host and not any(part.placed_part for part in on_host):
        share = min(1.0, planned.total() / max(1, sum(resident.values())))
        return Credit({node: int(share * size) for node, size in resident.items()}, devices)
    nodes = {node: min(size, resident.get(node, 0)) for node, size in planned.items()}
    return Credit(nodes, devices)


def spare_bytes(credit: Credit | None, draft: LoadPlan | None = None) -> Counter[str]:
    """By accelerator, what a plan may count on beyond the memory that is free now."""
    spare = Counter(credit.device_bytes if credit else {})
    for name, own in _by_memory(draft).items():
        spare[name] -= sum(each.total() for each in _node_needs(own))
    return spare


def check_fit(
    plan: LoadPlan,
    program: Program,
    topology: Topology,
    device: ResolvedDevice,
    credit: Credit | None = None,
    draft: LoadPlan | None = None,
    imported: Iterable[BackendName] = (),
) -> Fit:
    """`imported` names executors whose libraries the process needs, beyond the plan's."""
    credit, groups = credit or Credit(), _by_memory(plan, draft)
    devices = {"cpu": HOST} | {each.name: each for each in device.each}
    base = process_bytes([*imported, *(e.backend for e in plan.segments)], program.vocabulary)
    if plan.parts:
        base += _CROSSING_BYTES * plan.batch * program.hidden_size
    fits = [_fit_on(devices[name], own, base, topology, credit) for name, own in groups.items()]
    fit = join_fits(fits)
    if len(fits) == 1 or not device.is_unified:
        return fit
    headroom = topology.headroom_bytes + sum(credit.node_bytes.values())
    headroom += sum(credit.device_bytes.values())
    if fit.peak_bytes > headroom:
        problem = (
            f"The GPU shares the host's memory: together they need {format_bytes(fit.peak_bytes)}, "
            f"but {format_bytes(headroom)} is free."
        )
        fit = replace(fit, fits=False, problems=(*fit.problems, problem))
    return replace(fit, headroom_bytes=headroom)


def join_fits(fits: Sequence[Fit]) -> Fit:
    """Of several memories, each of which must fit."""
    sizes = ("peak", "weight", "cache", "scratch", "base", "headroom")
    sums = {f"{size}_bytes": sum(getattr(each, f"{size}_bytes") for each in fits) for size in sizes}
    problems = tuple(text for each in fits for text in each.problems)
    tightest = max(fits, key=lambda each: each.peak_bytes / max(1, each.headroom_bytes))
    pools = tuple(pool for each in fits for pool in each.pools)
    return replace(tightest, **sums, fits=not problems, pools=pools, problems=problems)


def process_bytes(backends: Iterable[BackendName], vocabulary: int | None) -> int:
    libraries = max(executor_named(name).process_bytes for name in backends)
    return libraries + _BYTES_PER_TOKEN * (vocabulary or 0)


def _fit_on(
    device: ResolvedDevice, plans: list[LoadPlan], base: int, topology: Topology, credit: Credit
) -> Fit:
    weights, cache, scratch = parts = _node_needs(plans)
    needs = weights.total(), cache.total(), scratch.total()
    limited_by: Literal["host", "cgroup", "device"]
    if device.free_bytes is not None:
        limited_by, base, where = "device", 0, f"on {device.label}"
        headroom = device.free_bytes + credit.device_bytes.get(device.name, 0)
        headroom = min(headroom, device.cap_bytes or headroom)
        total = device.total_bytes or headroom
        whole = Pool(device.label, None, *needs, headroom, total, device.name)
    else:
        is_host = topology.headroom_bytes == topology.available_bytes
        limited_by = "host" if is_host else "cgroup"
        where = "on this machine" if is_host else "under the cgroup memory limit"
        headroom = topology.headroom_bytes + sum(credit.node_bytes.values())
        whole = Pool("Memory", None, *needs, headroom, topology.memory_bytes)

    peak, is_placed = sum(needs) + base, any(plan.placed_part for plan in plans)
    pools = _node_pools(parts, topology, credit) if is_placed else (whole,)
    problems = []
    if peak > headroom:
        problems.append(
            f"The model needs {format_bytes(peak)}, but {format_bytes(headroom)} is free {where}."
        )
    if len(pools) > 1 or len(topology.memory_nodes) > 1 or not problems:
        problems += [
            f"{pool.label} needs {format_bytes(pool.needed_bytes)}, "
            f"but has {format_bytes(pool.headroom_bytes)} free."
            for pool in pools
            if pool.node is not None and not pool.fits
        ]
    return Fit(not problems, peak, *needs, base, headroom, limited_by, pools, tuple(problems))


def shard_weight_bytes(plan: LoadPlan) -> tuple[int, ...]:
    shards = range(len(plan.shards))
    return tuple(sum(weight.shard_bytes[at] for weight in plan.weights) for at in shards)


def by_memory_node(plan: LoadPlan, shard_bytes: Iterable[int]) -> Counter[int]:
    totals: Counter[int] = Counter()
    for shard, size in zip(plan.shards, shard_bytes, strict=True):
        totals[shard.memory_node] += size
    return totals


def _by_memory(*plans: LoadPlan | None) -> dict[str, list[LoadPlan]]:
    groups: dict[str, list[LoadPlan]] = {}
    for part in (part for plan in plans if plan for part in plan.each_part):
        groups.setdefault(part.device, []).append(part)
    return groups


def _node_needs(plans: Iterable[LoadPlan]) -> _Needs:
    weights, cache, scratch = needs = Counter[int](), Counter[int](), Counter[int]()
    for each in plans:
        weights.update(by_memory_node(each, shard_weight_bytes(each)))
        cache.update(by_memory_node(each, each.cache.shard_bytes))
        scratch.update(by_memory_node(each, each.scratch_bytes))
    return needs


def _node_pools(parts: _Needs, topology: Topology, credit: Credit) -> tuple[Pool, ...]:
    return tuple(
        Pool(
            label=f"Node {node}",
            node=node,
            weight_bytes=parts[0][node],
            cache_bytes=parts[1][node],
            scratch_bytes=parts[2][node],
            headroom_bytes=min(
                topology.node(node).available_bytes + credit.node_bytes.get(node, 0),
                topology.headroom_bytes + sum(credit.node_bytes.values()),
            ),
            total_bytes=topology.node(node).memory_bytes,
        )
        for node in sorted(parts[0])
    )
