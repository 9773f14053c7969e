"""Sizes the page pools that all sequences share."""

from collections import Counter

from numadeck.architectures.program import Program
from numadeck.errors import SettingsError
from numadeck.hardware.devices import ResolvedDevice
from numadeck.planning import footprint, torch_footprint
from numadeck.planning.division import cache_owners
from numadeck.planning.plan import PAGE, CachePlan, PoolPlan
from numadeck.settings import KvFormat, Settings


def pages_for(positions: int) -> int:
    return -(-positions // PAGE)


def window_pages(window: int, sequences: int, batch: int) -> int:
    """The most pages that these sequences see of a windowed layer in one step."""
    return sequences * (pages_for(window) + 1) + pages_for(batch)


def plan_cache(
    program: Program,
    settings: Settings,
    format: KvFormat,
    context: int,
    batch: int,
    threads: tuple[int, ...],
    device: ResolvedDevice,
) -> CachePlan:
    tokens, parallel = settings.cache_tokens or context, min(settings.parallel, batch)
    if tokens < context:
        raise SettingsError(
            f"A cache of {tokens:,} tokens cannot hold one context of {context:,}.",
            f"Raise cache_tokens to at least {context:,}, or lower the context.",
        )
    pools, sizes = [], Counter[int]()
    for kind, layers in program.caches.items():
        pages = pages_for(tokens)
        if kind.window:
            pages = min(pages, window_pages(kind.window, parallel, batch))
        pools.append(PoolPlan(pages, kind.window, cache_owners(kind.kv_heads, pages, threads)))
        if device.backend == "torch":
            size = torch_footprint.cache_tile_bytes(format, layers[0], device.dtype)
        else:
            size = footprint.cache_tile_bytes(format, layers[0])
        for owner, tiles in Counter(pools[-1].owners).items():
            sizes[owner] += tiles * size * len(layers)
    shard_bytes = tuple(sizes[shard] for shard in range(len(threads)))
    return CachePlan(format, context, tokens, parallel, tuple(pools), shard_bytes)
