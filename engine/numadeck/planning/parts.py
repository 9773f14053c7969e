"""Joins the plans of several executors into one, and takes such a plan apart again."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from operator import add

from msgspec.structs import replace

from numadeck.architectures.dividing import Divided, Part, divide
from numadeck.architectures.program import Program
from numadeck.planning.plan import LoadPlan, Share, WeightPlan


def join_parts(whole: LoadPlan, parts: Sequence[LoadPlan], owners: Sequence[int]) -> LoadPlan:
    """`whole` has all on one device. `owners` has the part of each operation, then of the head."""
    firsts = list(accumulate((len(part.shards) for part in parts), initial=0))
    segments, start = [], 0
    for owner, run in groupby(owners):
        stop = min(start + len(list(run)), len(owners) - 1)
        shards = tuple(range(firsts[owner], firsts[owner + 1]))
        segments.append(replace(parts[owner].segments[0], start=start, stop=stop, shards=shards))
        start = stop

    weights: dict[str, WeightPlan] = {}
    for part, first in zip(parts, firsts, strict=False):
        after = firsts[-1] - first - len(part.shards)
        for own in part.weights:
            bounds = (0,) * first + own.row_bounds + own.row_bounds[-1:] * after
            sizes = (0,) * first + own.shard_bytes + (0,) * after
            if other := weights.get(own.name):  # Such as a tied head, far from its embedding.
                assert part.host, "each weight has one place on a machine"
                sizes = tuple(map(add, sizes, other.shard_bytes))
            weights[own.name] = replace(own, row_bounds=bounds, shard_bytes=sizes)
    return LoadPlan(
        segments=tuple(segments),
        batch=whole.batch,
        shards=tuple(
            shard if part.placed_part else replace(shard, cpus=())
            for part in parts
            for shard in part.shards
        ),
        weights=tuple(weights[each.name] for each in whole.weights),
        cache=replace(
            whole.cache,
            pools=tuple(replace(pool, owners=()) for pool in whole.cache.pools),
            shard_bytes=tuple(size for part in parts for size in part.cache.shard_bytes),
        ),
        scratch_bytes=tuple(size for part in parts for size in part.scratch_bytes),
        parts=tuple(parts),
    )


def join_shares(whole: LoadPlan, shares: Sequence[Share]) -> LoadPlan:
    parts: list[LoadPlan] = []
    owners: dict[str, list[int]] = {}
    for share in _own_first(shares):
        owners[share.host] = [len(parts) + owner for owner in operation_owners(share.plan)]
        for part in share.plan.each_part:
            parts.append(replace(part, segments=(replace(part.segments[0], host=share.host),)))
    hosted = (owner for share in shares[:-1] for owner in owners[share.host][:-1])
    return replace(join_parts(whole, parts, [*hosted, *owners[""]]), shares=tuple(shares))


def shard_parts(plan: LoadPlan) -> list[LoadPlan]:
    """The part of each shard."""
    return [part for part in plan.each_part for _ in part.shards]


def operation_owners(plan: LoadPlan) -> list[int]:
    """The place in `each_part` of every operation, and then of the head."""
    places = [at for at, part in enumerate(plan.each_part) for _ in part.shards]
    owners = [
        places[each.shards[0]] for each in plan.segments for _ in range(each.start, each.stop)
    ]
    return [*owners, places[plan.segments[-1].shards[0]]]


def divide_as_planned(plan: LoadPlan, program: Program) -> Divided:
    return divide(program, operation_owners(plan)[:-1], len(plan.parts))


def with_programs(plan: LoadPlan, program: Program) -> Iterator[tuple[LoadPlan, Part]]:
    """Each part's plan, with what it runs."""
    if plan.shares:
        found = (
            Part(
                part.program,
                tuple(program.operations_before(share.start) + at for at in part.places),
            )
            for share in _own_first(plan.shares)
            for _, part in with_programs(share.plan, program.section(share.start, share.stop))
        )
        return zip(plan.parts, found, strict=True)
    if plan.parts:
        return zip(plan.parts, divide_as_planned(plan, program).parts, strict=True)
    return iter([(plan, Part(program, tuple(range(len(program.operations)))))])


def _own_first(shares: Sequence[Share]) -> list[Share]:
    return [shares[-1], *shares[:-1]]
