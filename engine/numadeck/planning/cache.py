"""Sizes the page pools that all sequences share."""

from collections import Counter
from dataclasses import replace

from numadeck.architectures.operations import PagedCache
from numadeck.errors import SettingsError
from numadeck.formats import KvFormat
from numadeck.planning.division import cache_owners
from numadeck.planning.executors import executor_named
from numadeck.planning.executors.executor import Assignment
from numadeck.planning.plan import PAGE, CachePlan, LoadPlan, PoolPlan

SNAPSHOT_EVERY = 8 * PAGE  # Tokens of a prompt.
_MOST_SNAPSHOTS = 16


def pages_for(positions: int) -> int:
    return -(-positions // PAGE)


def snapshots_for(tokens: int) -> int:
    """Those of one conversation's last turn, and some along a long prompt."""
    return min(_MOST_SNAPSHOTS, 3 + tokens // SNAPSHOT_EVERY)


def window_pages(window: int, sequences: int, batch: int) -> int:
    """The most pages that these sequences see of a windowed layer in one step.

    A window may straddle one page more than it fills, and each sequence's share of the batch may
    begin a page of its own.
    """
    return sequences * (pages_for(window) + 1) + pages_for(batch) + sequences - 1


def head_page_bytes(work: Assignment, kind: PagedCache, format: KvFormat) -> int:
    """One KV head's part of a page, in all the layers of one pool."""
    executor = executor_named(work.device.backend)
    return len(work.program.caches[kind]) * executor.page_bytes(work, kind, format)


def plan_cache(
    work: Assignment, format: KvFormat, context: int, batch: int, threads: tuple[int, ...]
) -> CachePlan:
    settings = work.settings
    tokens, parallel = settings.cache_tokens or context, min(settings.parallel, batch)
    if tokens < context:
        which = "context" if settings.context else "default context"
        raise SettingsError(
            f"cache_tokens is {tokens:,}, but one reply may take the {which} of {context:,}.",
            f"Raise cache_tokens to at least {context:,}, or set context to {tokens:,} or less.",
            setting="cache_tokens",
        )
    pools, sizes = [], Counter[int]()
    for kind in work.program.caches:
        pages = pages_for(tokens)
        if kind.window:
            pages = min(pages, window_pages(kind.window, parallel, batch))
        pools.append(PoolPlan(pages, kind.window, cache_owners(kind.kv_heads, pages, threads)))
        for owner, count in Counter(pools[-1].owners).items():
            sizes[owner] += count * head_page_bytes(work, kind, format)
    # A running reply reads one slot and writes another. The rest hold snapshots.
    slots = 2 * parallel + snapshots_for(tokens) if work.program.recurrences else 0
    each = executor_named(work.device.backend).slot_bytes(work, threads)
    shard_bytes = tuple(sizes[shard] + slots * size for shard, size in enumerate(each))
    return CachePlan(format, context, tokens, parallel, tuple(pools), shard_bytes, slots)


def layer_cache_bytes(work: Assignment, whole: LoadPlan, layer: int) -> int:
    """What one layer adds to the cache of the `whole` plan."""
    program, cache = work.program, whole.cache
    alone = replace(program, prologue=(), layers=(program.layers[layer],), epilogue=())
    work = replace(work, program=alone)
    return sum(plan_cache(work, cache.format, cache.context, whole.batch, (1,)).shard_bytes)
