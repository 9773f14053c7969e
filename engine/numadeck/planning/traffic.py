"""What one decoded token reads and exchanges, counted from the plan."""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from numadeck.architectures.operations import Attend, Embed, PagedCache, RouteExperts
from numadeck.architectures.program import Program, weights_in
from numadeck.architectures.sparse import AttendSparse, Choose, Remember
from numadeck.architectures.weights import Weight
from numadeck.formats import row_bytes
from numadeck.planning import footprint
from numadeck.planning.parts import with_programs
from numadeck.planning.phases import Phases, seen_positions
from numadeck.planning.plan import PAGE, LoadPlan, WeightPlan


class Reading(NamedTuple):
    cache: PagedCache
    most: int | None = None  # The positions that an indexer lets through.


class Flow(msgspec.Struct, frozen=True):
    """Bytes that one shard's threads read from one node's memory."""

    shard: int
    memory_node: int
    weight_bytes: int
    cache_bytes: int


class Traffic(msgspec.Struct, frozen=True):
    """One decoded token, with `depth` tokens before it. Only the chosen experts count."""

    depth: int
    weight_bytes: int
    cache_bytes: int
    flows: tuple[Flow, ...]
    barriers: int  # Of all threads, across nodes.
    remote_read_bytes: int  # Weights and KV cache read from another node's memory.
    exchanged_bytes: int  # Activations that cross between nodes.
    shard_barriers: int  # Of one shard's threads.
    redundant_bytes: int  # Read only to repeat what another thread computes too.
    tasks_per_thread: dict[str, float]  # By phase, where they are fewest. Below 1, threads idle.
    crossings: int = 0  # Between the parts of a divided plan.
    crossing_bytes: int = 0


def count_traffic(plan: LoadPlan, program: Program, depth: int = 0) -> Traffic:
    if not plan.parts:
        return _count_part(plan, program, depth)
    parts = list(with_programs(plan, program))
    found = [_count_part(own, part.program, depth) for own, part in parts]
    firsts = accumulate((len(own.shards) for own, _ in parts), initial=0)
    legs = [(part.program, leg) for _, part in parts for leg in part.program.legs]
    return replace(
        found[0],  # Only the native part has barriers and tasks.
        weight_bytes=sum(each.weight_bytes for each in found),
        cache_bytes=sum(each.cache_bytes for each in found),
        flows=tuple(
            replace(flow, shard=first + flow.shard)
            for each, first in zip(found, firsts, strict=False)
            for flow in each.flows
        ),
        crossings=len(plan.segments) - 1,
        crossing_bytes=sum(4 * own.width(leg.departures) for own, leg in legs)
        + 4 * program.width(program.carried) * len(plan.shares[:-1]),
    )


def token_bytes(plan: LoadPlan, program: Program) -> int:
    """Of weights, that decoding one token reads."""
    if not plan.parts:
        return _weight_reads(plan, program).total()
    formats = {each.name: each.format for each in plan.weights}
    active = _active_weights(program)
    return sum(n * each.rows * row_bytes(formats[each.name], each.columns) for each, n in active)


def _count_part(plan: LoadPlan, program: Program, depth: int) -> Traffic:
    length = min(depth + 1, plan.cache.context)
    weights, cache = _weight_reads(plan, program), _cache_reads(plan, program, length)
    flows = tuple(Flow(*route, weights[route], cache[route]) for route in sorted(weights + cache))
    phases = list(Phases(plan, program, length))
    tasks: dict[str, float] = {}
    for phase in (each for each in phases if each.name):
        fewest = min(n / len(own.cpus) for n, own in zip(phase.tasks, plan.shards, strict=True))
        tasks[phase.name] = min(fewest, tasks.get(phase.name, fewest))
    return Traffic(
        depth=depth,
        weight_bytes=weights.total(),
        cache_bytes=cache.total(),
        flows=flows,
        barriers=sum(phase.barrier == "all" for phase in phases),
        remote_read_bytes=sum(
            flow.weight_bytes + flow.cache_bytes
            for flow in flows
            if flow.memory_node != plan.shards[flow.shard].node
        ),
        exchanged_bytes=sum(phase.exchanged_bytes for phase in phases),
        shard_barriers=sum(phase.barrier == "shard" for phase in phases),
        redundant_bytes=sum(phase.redundant_bytes for phase in phases),
        tasks_per_thread=tasks,
    )


def _weight_reads(plan: LoadPlan, program: Program) -> Counter[tuple[int, int]]:
    """By the shard that reads and the node that is read."""
    planned = {weight.name: weight for weight in plan.weights}
    reads: Counter[tuple[int, int]] = Counter()
    routers = routers_of(program)
    for weight, matrices in _active_weights(program):
        for shard, node, size in matrix_reads(plan, weight, planned[weight.name], routers):
            reads[shard, node] += matrices * size
    return reads


def routers_of(program: Program) -> set[Weight]:
    return {op.router.weight for op in program.routings if not isinstance(op.router, str)}


def matrix_reads(
    plan: LoadPlan, weight: Weight, own: WeightPlan, routers: set[Weight]
) -> Iterator[tuple[int, int, int]]:
    """Of one matrix of a stack, or a vector: the shard that reads, the node, and the bytes."""
    homes = [shard.memory_node for shard in plan.shards]
    for shard, (start, stop) in enumerate(pairwise(own.row_bounds)):
        if weight.is_vector:
            yield shard, homes[shard], footprint.vector_bytes(weight.columns)
            continue
        size = (stop - start) * row_bytes(own.format, weight.columns)
        # Every shard routes for itself.
        for reader in range(len(homes)) if weight in routers else (shard,):
            yield reader, homes[{"first": 0, "split": shard, "mirror": reader}[own.store]], size


def _active_weights(program: Program) -> Iterator[tuple[Weight, int]]:
    """Each weight that a token reads, and how many of its matrices."""
    for part in (*program.operations, program.head):
        if isinstance(part, Embed):
            continue  # One row.
        routed = part.stacks if isinstance(part, RouteExperts) else ()
        top_k = part.routing.top_k if isinstance(part, RouteExperts) else 0
        for weight in weights_in(part):
            yield weight, top_k if weight in routed else weight.count


def _cache_reads(plan: LoadPlan, program: Program, length: int) -> Counter[tuple[int, int]]:
    reads: Counter[tuple[int, int]] = Counter()
    for reading, layers in Counter(reading for _, reading in cache_readings(program)).items():
        for shard, size in page_reads(plan, program, reading, length).items():
            reads[shard, plan.shards[shard].memory_node] += layers * size
    for shard, size in enumerate(footprint.slot_bytes(program, plan.threads)):
        reads[shard, plan.shards[shard].memory_node] += size
    return reads


def page_reads(plan: LoadPlan, program: Program, reading: Reading, length: int) -> Counter[int]:
    """By shard, the bytes that one layer reads for the last of `length` positions."""
    kind, most = reading
    pool = plan.cache.pools[list(program.caches).index(kind)]
    page = footprint.cache_tile_bytes(plan.cache.format, kind)
    share = min(1, most / length) if most else 1
    reads = Counter[int]()
    for _, shard, count in seen_positions(pool, kind.kv_heads, length):
        reads[shard] += int(count * page * share) // PAGE
    return reads


def cache_readings(program: Program) -> Iterator[tuple[int, Reading]]:
    """Each time that a cache is read, with the place of the operation."""
    memories: dict[str, PagedCache] = {}
    for at, op in enumerate(program.operations):
        if isinstance(op, Attend):
            yield at, Reading(op.cache)
        elif isinstance(op, Remember):
            memories[op.memory] = op.cache
        elif isinstance(op, Choose):
            yield at, Reading(memories[op.memory])
        for recall in op.recalls if isinstance(op, AttendSparse) else ():
            cache = memories[recall.memory]
            items = program.buffers[recall.chosen] // recall.lists if recall.chosen else 0
            yield at, Reading(cache, items * recall.group * (cache.stride or 1) or None)
