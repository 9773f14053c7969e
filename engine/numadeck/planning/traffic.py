"""What one decoded token reads and exchanges, counted from the plan."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import msgspec

from numadeck.architectures.operations import (
    Attend,
    Embed,
    FeedForward,
    Normalize,
    Project,
    ProjectHeads,
    RouteExperts,
)
from numadeck.architectures.program import Program, weights_in
from numadeck.architectures.weights import Weight
from numadeck.planning import footprint
from numadeck.planning.division import cache_owners
from numadeck.planning.plan import LoadPlan

_BARRIERS = {
    Embed: 1, Normalize: 1, Project: 1, ProjectHeads: 1,
    Attend: 2, FeedForward: 2, RouteExperts: 2,
}  # fmt: skip
_FLOAT = 4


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
    barriers: int  # Of all threads.
    remote_read_bytes: int  # Weights and KV cache read from another node's memory.
    exchanged_bytes: int  # Activations that cross between nodes.


def count_traffic(plan: LoadPlan, program: Program, depth: int = 0) -> Traffic:
    planned = {weight.name: weight for weight in plan.weights}
    homes = [shard.memory_node for shard in plan.shards]
    # Whoever computes a value writes it into the copy of every other shard.
    remote_copies = [
        sum(other.node != shard.node for other in plan.shards) for shard in plan.shards
    ]
    weights: Counter[tuple[int, int]] = Counter()
    exchanged = 0
    for weight, matrices, outputs in _active_weights(program):
        own = planned[weight.name]
        for shard, (start, stop) in enumerate(pairwise(own.row_bounds)):
            if weight.is_vector:
                weights[shard, homes[shard]] += footprint.vector_bytes(weight.columns)
                continue
            size = matrices * (stop - start) * footprint.row_bytes(own.format, weight.columns)
            weights[shard, homes[0 if own.store == "first" else shard]] += size
            is_head = program.head is not None and weight is program.head.linear.weight
            # Logits go to one array, beside the first shard.
            away = plan.shards[shard].node != plan.shards[0].node
            copies = away if is_head else remote_copies[shard]
            exchanged += _FLOAT * outputs * (stop - start) * copies

    cache: Counter[tuple[int, int]] = Counter()
    for window, layers in Counter(each.window for each in program.attentions).items():
        attend = replace(program.attentions[0], window=window)
        positions, crossing = _attention(plan, attend, depth, remote_copies)
        tile = footprint.cache_tile_bytes(plan.cache.format, attend)
        for shard, count in positions.items():
            cache[shard, homes[shard]] += layers * count * tile // footprint.CACHE_TILE
        exchanged += layers * crossing

    flows = tuple(Flow(*route, weights[route], cache[route]) for route in sorted(weights + cache))
    return Traffic(
        depth=depth,
        weight_bytes=weights.total(),
        cache_bytes=cache.total(),
        flows=flows,
        barriers=sum(_BARRIERS[type(op)] for op in program.operations) + bool(program.head),
        remote_read_bytes=sum(
            flow.weight_bytes + flow.cache_bytes
            for flow in flows
            if flow.memory_node != plan.shards[flow.shard].node
        ),
        exchanged_bytes=exchanged,
    )


def _active_weights(program: Program) -> Iterator[tuple[Weight, int, int]]:
    """Each weight that a token reads, how many of its matrices, and how many results it shares."""
    for part in (*program.operations, program.head):
        if isinstance(part, Embed):
            continue  # One row.
        for weight in weights_in(part):
            matrices = outputs = weight.count
            if isinstance(part, RouteExperts) and not weight.is_vector:
                matrices = part.routing.top_k
                outputs = 1 if weight is part.down else matrices
            # A gate's results are multiplied into those of `up` before anyone else sees them.
            yield weight, matrices, 0 if weight.role == "gate" else outputs


def _attention(
    plan: LoadPlan, attend: Attend, depth: int, remote_copies: list[int]
) -> tuple[Counter[int], int]:
    """Cached positions that each shard reads in one layer, and the bytes that cross nodes."""
    stop = min(depth + 1, plan.cache.context)
    start = max(0, stop - (attend.window or stop))
    owners, group = (
        cache_owners(
            attend.kv_heads, -(-plan.cache.context // 128), tuple(len(s.cpus) for s in plan.shards)
        ),
        attend.heads // attend.kv_heads,
    )
    positions: Counter[int] = Counter()
    crossing = 0
    for kv_head in range(attend.kv_heads):
        partials: Counter[int] = Counter()  # By the node that computes them.
        for tile in range(start // footprint.CACHE_TILE, -(-stop // footprint.CACHE_TILE)):
            owner = owners[tile * attend.kv_heads + kv_head]
            first = tile * footprint.CACHE_TILE
            positions[owner] += min(stop, first + footprint.CACHE_TILE) - max(start, first)
            partials[plan.shards[owner].node] += 1
        for head in range(kv_head * group, (kv_head + 1) * group):
            # Shards merge equal runs of query heads, and share the results.
            merger = ((head + 1) * len(plan.shards) - 1) // attend.heads
            remote = partials.total() - partials[plan.shards[merger].node]
            crossing += _FLOAT * remote * (attend.value_width + 2)
            crossing += _FLOAT * attend.value_width * remote_copies[merger]
    return positions, crossing
