"""Ask the kernel where a loaded model's pages and threads are."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from numadeck import _native
from numadeck.backends.backend import Backend
from numadeck.planning.placement import (
    PROVEN_SHARE,
    Placement,
    Residency,
    WeightPlacement,
    WorkerPlacement,
)
from numadeck.planning.shards import describe_shards
from numadeck.units import format_bytes

_ABSENT = -1


@dataclass(frozen=True, slots=True)
class Region:
    """Memory that was planned for one shard."""

    kind: Literal["weights", "cache", "scratch"]
    name: str  # A weight's; otherwise empty.
    shard: int
    address: int
    size: int


def prove_placement(
    backend: Backend, regions: list[Region], affinities: list[list[list[int]]]
) -> Placement:
    """`affinities` has each worker's allowed CPUs, by shard."""
    plan = backend.plan
    problems = []
    if backend.binding_problem:
        problems.append(f"Memory is not bound: {backend.binding_problem}.")
    if backend.pinning_problem:
        problems.append(f"Threads are not pinned: {backend.pinning_problem}.")

    measured = True
    try:
        found = [_native.page_nodes(region.address, region.size) for region in regions]
    except OSError as error:
        measured, found = False, [{} for _ in regions]
        problems.append(f"The kernel does not say where pages are: {error.strerror or error}.")

    by_kind, by_name = defaultdict(list), defaultdict(list)
    for region, pages in zip(regions, found, strict=True):
        node = plan.shards[region.shard].memory_node
        resident = {home: size for home, size in pages.items() if home != _ABSENT}
        residency = Residency({node: region.size}, resident, resident.get(node, 0))
        by_kind[region.kind].append(residency)
        by_name[region.name].append(residency)
    weights, cache, scratch = (_total(by_kind[kind]) for kind in ("weights", "cache", "scratch"))

    workers = tuple(
        WorkerPlacement(index, shard.node, cpu, tuple(allowed))
        for index, (shard, masks) in enumerate(zip(plan.shards, affinities, strict=True))
        for cpu, allowed in zip(shard.cpus, masks, strict=True)
    )
    if measured:
        problems += _page_problems(weights, cache)
    pinned = sum(worker.pinned for worker in workers)
    if pinned < len(workers) and not backend.pinning_problem:
        problems.append(f"{len(workers) - pinned} of the workers are not on their planned CPU.")

    pages_summary = (
        f"{weights.placed_share:.1%} of weight pages are on their planned node"
        if measured
        else "page placement is unknown"
    )
    return Placement(
        proven=not problems,
        summary=f"{describe_shards(plan.shards)}: {pages_summary}; "
        f"{pinned} of {len(workers)} workers are pinned.",
        measured=measured,
        weights=weights,
        cache=cache,
        scratch=scratch,
        by_weight=tuple(
            WeightPlacement(own.name, own.role, own.layer, own.store, _total(by_name[own.name]))
            for own in plan.weights
        ),
        workers=workers,
        problems=tuple(problems),
    )


def _total(parts: Iterable[Residency]) -> Residency:
    planned: Counter[int] = Counter()
    resident: Counter[int] = Counter()
    placed = 0
    for part in parts:
        planned.update(part.planned)
        resident.update(part.resident)
        placed += part.placed_bytes
    return Residency(dict(planned), dict(resident), placed)


def _page_problems(weights: Residency, cache: Residency) -> list[str]:
    problems = []
    if weights.placed_share < PROVEN_SHARE:
        absent = sum(weights.planned.values()) - sum(weights.resident.values())
        problems.append(
            f"Of the weights, {format_bytes(weights.misplaced_bytes)} is on another node "
            f"and {format_bytes(absent)} is not in memory."
        )
    # KV pages appear as they are first written, so only those that exist are judged.
    due = sum(cache.resident.values())
    if cache.placed_bytes < PROVEN_SHARE * due:
        missed = format_bytes(due - cache.placed_bytes)
        problems.append(f"Of the KV cache, {missed} is not on its planned node.")
    return problems
