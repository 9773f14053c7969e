"""Divide matrix rows and KV tiles among shards, in proportion to their threads."""

from functools import lru_cache
from itertools import accumulate
from math import gcd, lcm

from numadeck.planning.footprint import ROW_TILE

# The slowest shard sets the pace, so whole heads may add at most this much to its work.
_HEAD_IMBALANCE = 1.05


@lru_cache(maxsize=1024)
def row_bounds(rows: int, threads: tuple[int, ...], head_width: int = 1) -> tuple[int, ...]:
    """Cut at whole heads where that is about as even as cutting at kernel tiles."""
    by_tile, tile_load = _cut(rows, threads, ROW_TILE)
    if rows % head_width:
        return by_tile
    by_head, head_load = _cut(rows, threads, lcm(head_width, ROW_TILE))
    return by_head if head_load <= _HEAD_IMBALANCE * tile_load else by_tile


def cache_owners(heads: int, tiles: int, threads: tuple[int, ...]) -> tuple[int, ...]:
    """The shard of each tile of each KV head, tile by tile.

    Where heads divide in proportion, a head stays on one shard. Otherwise shards take turns, so
    that the work is even at every depth and not only with the context full.
    """
    common = gcd(*threads)
    shares = [count // common for count in threads]
    turns = sorted(
        ((turn + 0.5) / share, shard) for shard, share in enumerate(shares) for turn in range(share)
    )
    period = min(tiles, lcm(len(turns), heads) // heads)
    pattern = tuple(
        owner
        for tile in range(period)
        for owner in sorted(turns[(tile * heads + head) % len(turns)][1] for head in range(heads))
    )
    return (pattern * -(-tiles // period))[: tiles * heads]


def _cut(rows: int, threads: tuple[int, ...], unit: int) -> tuple[tuple[int, ...], float]:
    """Bounds at multiples of `unit`, and the most units that a thread gets, in rows."""
    units = -(-rows // unit)
    counts = [units * share // sum(threads) for share in threads]
    for _ in range(units - sum(counts)):
        counts[min(range(len(threads)), key=lambda at: (counts[at] + 1) / threads[at])] += 1
    bounds = tuple(min(rows, done * unit) for done in accumulate(counts, initial=0))
    return bounds, max(unit * count / share for count, share in zip(counts, threads, strict=True))
