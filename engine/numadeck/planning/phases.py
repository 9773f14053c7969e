"""How the native decoder shares out one decoded token, between one barrier and the next.

This follows native/decoder/. A test holds its barriers and tasks against the running decoder's.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from numadeck.architectures.operations import (
    Attend,
    FeedForward,
    Project,
    ProjectHeads,
    RouteExperts,
)
from numadeck.architectures.program import Operation, Program
from numadeck.architectures.recurrent import CHANNEL_GROUP, Average, Convolve, Recur, State
from numadeck.architectures.sparse import AttendSparse
from numadeck.architectures.weights import Weight
from numadeck.formats import FORMATS
from numadeck.planning import footprint
from numadeck.planning.footprint import CHUNK_ROWS, INPUT_BLOCK, QUERY_BLOCK, ROW_TILE, ceil_div
from numadeck.planning.plan import PAGE, LoadPlan, PoolPlan

_FLOAT = 4

Reach = Literal["shard", "all"]
ByShard = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Phase:
    name: str  # Empty for one that is over too soon to matter.
    tasks: ByShard
    barrier: Reach  # Who waits at its end.
    exchanged_bytes: int = 0  # Between nodes.
    redundant_bytes: int = 0  # Read only to repeat what another thread computes too.


def seen_positions(pool: PoolPlan, kv_heads: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """For each KV head and page that the last of `stop` positions sees: head, shard, positions."""
    start = max(0, stop - (pool.window or stop))
    for tile in range(start // PAGE, ceil_div(stop, PAGE)):
        count = min(stop, (tile + 1) * PAGE) - max(start, tile * PAGE)
        for head in range(kv_heads):
            yield head, pool.owners[tile % pool.pages * kv_heads + head], count


class Phases:
    """Of the token that makes a sequence `length` long."""

    def __init__(self, plan: LoadPlan, program: Program, length: int) -> None:
        self._program, self._length = program, length
        self._planned = {weight.name: weight for weight in plan.weights}
        self._pools = dict(zip(program.caches, plan.cache.pools, strict=True))
        self._threads = plan.threads
        self._nodes = tuple(shard.node for shard in plan.shards)
        self._shards = range(len(plan.shards))
        self._is_whole = {
            kind: pool.owners == pool.owners[: kind.kv_heads] * pool.pages
            for kind, pool in self._pools.items()
        }

    def __iter__(self) -> Iterator[Phase]:
        operations = self._program.operations
        befores, afters = (None, *operations[:-1]), (*operations[1:], None)
        for before, op, after in zip(befores, operations, afters, strict=False):
            match op:
                case Project():
                    yield self._project(before, op, after)
                case ProjectHeads():
                    rows = self._rows(op.stack)
                    tasks = tuple(op.stack.count * bool(own) for own in rows)
                    yield Phase("heads", tasks, "all", self._publish(rows, op.stack.count))
                case Attend():
                    yield from self._attend(op, self._hands_over(op, after))
                case FeedForward():
                    gate = op.gate.weight if op.gate else None
                    up, down = op.up.weight, op.down.weight
                    yield self._widen(up, down, 1, self._staging(op.norm, up, gate))
                    yield self._narrow(up, down, 1, self._chunks(self._rows(down)), "all")
                case RouteExperts():
                    yield from self._route(op)
                case Recur():
                    heads = footprint.state_parts(op.state, self._threads)
                    size = _row_bytes(op.value_width, self._hands_over(op, after))
                    yield Phase("recurrence", heads, "all", self._publish(heads, 1, size))
                case Convolve() | Average():
                    parts = footprint.state_parts(op.state, self._threads)
                    yield Phase("", parts, "all", self._publish(parts, CHANNEL_GROUP))
                case AttendSparse():
                    heads = footprint.state_parts(State(op.heads, 0), self._threads)
                    tasks = tuple(map(min, heads, self._threads))
                    yield Phase("attention", tasks, "all", self._publish(heads, op.value_width))
                case _:
                    yield Phase("", self._each(1), "all")
        if head := self._program.head:
            weight, rows = head.linear.weight, self._rows(head.linear.weight)
            # Logits go to one array, beside the first shard.
            away = sum(n for n, at in zip(rows, self._nodes, strict=True) if at != self._nodes[0])
            staged = self._staging(True, weight)
            yield Phase("head", self._chunks(rows), "all", _FLOAT * away, staged)

    def _project(self, before: Operation | None, op: Project, after: Operation | None) -> Phase:
        weights = [linear.weight for _, linear in op.outputs]
        tasks = _added(*(self._chunks(self._rows(weight)) for weight in weights))
        is_handed = isinstance(before, Attend | Recur) and self._hands_over(before, op)
        staged = 0 if is_handed else self._staging(op.norm, *weights)
        name = weights[0].role
        if isinstance(after, Attend) and self._feeds_own_heads(op, after):
            return Phase(name, tasks, "shard", 0, staged)
        return Phase(name, tasks, "all", self._publish(_added(*map(self._rows, weights))), staged)

    def _attend(self, op: Attend, is_handed: bool) -> Iterator[Phase]:
        pool, is_whole = self._pools[op.cache], self._is_whole[op.cache]
        seen, group = list(seen_positions(pool, op.kv_heads, self._length)), op.heads // op.kv_heads
        stores = Counter(shard for _, shard, _ in seen[-op.kv_heads :])
        yield Phase("", self._listed(stores, bool(op.key)), "shard")

        head_bytes = _row_bytes(op.value_width, is_handed)
        workers, blocks = sum(self._threads), ceil_div(group, QUERY_BLOCK)
        whole_heads = self._publish(self._listed(stores), group, head_bytes)
        queries = max(group, 4)
        if is_whole and 4 * workers * min(queries, QUERY_BLOCK) <= op.kv_heads * queries:
            yield Phase("attention", self._listed(stores, blocks), "all", whole_heads)
            return
        pieces = min(max(ceil_div(workers, len(seen)), blocks), group)
        tasks = self._listed(Counter(shard for _, shard, _ in seen), pieces)
        if len(seen) == op.kv_heads:
            yield Phase("attention", tasks, "all", whole_heads)
        elif is_whole:
            yield Phase("attention", tasks, "shard")
            yield Phase("", self._listed(stores, group), "all", whole_heads)
        else:
            mergers = [head * len(self._shards) // op.heads for head in range(op.heads)]
            remote = sum(
                count * (self._nodes[merger] != self._nodes[shard])
                for (head, shard), count in Counter(each[:2] for each in seen).items()
                for merger in mergers[head * group : (head + 1) * group]
            )
            merges = self._listed(Counter(mergers))
            yield Phase("attention", tasks, "all", _FLOAT * remote * (op.value_width + 2))
            yield Phase("", merges, "all", self._publish(merges, 1, head_bytes))

    def _route(self, op: RouteExperts) -> Iterator[Phase]:
        up, down, top_k = op.up.weight, op.down.weight, op.routing.top_k
        router = None if isinstance(op.router, str) else op.router.weight
        staged = self._staging(op.norm, *op.stacks[:-1], router)
        if router:
            format = FORMATS[self._planned[router.name].format]
            slices = footprint.router_slices(router.columns) if format.is_plain else 1
            again = (len(self._shards) - 1) * router.rows * format.row_bytes(router.columns)
            yield Phase("router", self._chunks(self._each(router.rows), slices), "shard", 0, again)
        yield Phase("", self._each(0), "shard", 0, staged)
        yield self._widen(up, down, top_k, 0)
        rows = self._rows(down)
        yield self._narrow(up, down, top_k, self._chunks(rows, top_k), "shard")
        yield Phase("", self._chunks(rows), "all")

    def _widen(self, up: Weight, down: Weight, experts: int, staged: int) -> Phase:
        rows, is_handed = self._rows(up), self._hands_inner_over(up, down)
        tasks = self._chunks(rows, experts, INPUT_BLOCK if is_handed else ROW_TILE)
        sizes = tuple(_row_bytes(own, is_handed) for own in rows)
        return Phase("up", tasks, "all", self._publish(sizes, experts, 1), staged)

    def _narrow(self, up: Weight, down: Weight, experts: int, tasks: ByShard, end: Reach) -> Phase:
        staged = 0 if self._hands_inner_over(up, down) else experts * self._staging(None, down)
        return Phase("down", tasks, end, self._publish(self._rows(down)), staged)

    def _hands_inner_over(self, up: Weight, down: Weight) -> bool:
        bounds = self._planned[up.name].row_bounds
        is_aligned = all(at % INPUT_BLOCK == 0 or at == up.rows for at in bounds)
        return is_aligned and self._is_quantized(down)

    def _hands_over(self, op: Attend | Recur, after: Operation | None) -> bool:
        return (
            isinstance(after, Project)
            and (after.source, after.norm, op.value_width % INPUT_BLOCK) == (op.target, None, 0)
            and all(self._is_quantized(linear.weight) for _, linear in after.outputs)
        )

    def _feeds_own_heads(self, op: Project, attend: Attend) -> bool:
        owned = Counter(self._pools[attend.cache].owners[: attend.kv_heads])
        return self._is_whole[attend.cache] and all(
            target in (attend.query, attend.key, attend.value)
            and self._rows(linear.weight)
            == self._listed(owned, linear.weight.rows // owned.total())
            for target, linear in op.outputs
        )

    def _staging(self, is_copied: object, *weights: Weight | None) -> int:
        """For one token, every thread normalises and quantizes a product's input for itself."""
        readers = [weight for weight in weights if weight]
        is_staged = is_copied or any(map(self._is_quantized, readers))
        return _FLOAT * readers[0].columns * (sum(self._threads) - 1) if is_staged else 0

    def _publish(self, counts: ByShard, times: int = 1, size: int = _FLOAT) -> int:
        """Whoever computes a value writes it into the copy of every other shard."""
        remote = (len(self._nodes) - self._nodes.count(node) for node in self._nodes)
        return times * size * sum(n * copies for n, copies in zip(counts, remote, strict=True))

    def _chunks(self, rows: ByShard, matrices: int = 1, least: int = ROW_TILE) -> ByShard:
        def count(own: int, threads: int) -> int:
            each = own * matrices // threads
            size = CHUNK_ROWS if each >= 8 * CHUNK_ROWS else 32 if each >= CHUNK_ROWS else least
            while size < footprint.SINGLE_CHUNK_ROWS and each >= 16 * size:
                size *= 2
            return matrices * ceil_div(own, size)

        return tuple(map(count, rows, self._threads))

    def _rows(self, weight: Weight) -> ByShard:
        return tuple(b - a for a, b in pairwise(self._planned[weight.name].row_bounds))

    def _is_quantized(self, weight: Weight) -> bool:
        return not FORMATS[self._planned[weight.name].format].is_plain

    def _each(self, count: int) -> ByShard:
        return (count,) * len(self._shards)

    def _listed(self, counts: Counter[int], times: int = 1) -> ByShard:
        return tuple(times * counts[shard] for shard in self._shards)


def _added(*counts: ByShard) -> ByShard:
    return tuple(map(sum, zip(*counts, strict=True)))


def _row_bytes(width: int, is_quantized: bool) -> int:
    return footprint.block_row_bytes(width) if is_quantized else _FLOAT * width
