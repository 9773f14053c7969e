"""Changes to the settings that would make a plan fit."""

from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from numadeck.hardware.machine import Topology
from numadeck.planning.fit import Fit
from numadeck.planning.plan import PAGE, CachePlan, LoadPlan
from numadeck.settings import Settings

_Change = dict[str, Any]


def find_alternatives(
    settings: Settings,
    plan: LoadPlan,
    fit: Fit,
    topology: Topology,
    fit_of: Callable[[Settings], Fit],
) -> tuple[str, ...]:
    """The mildest change of each kind that is enough; failing that, the mildest combination."""

    def first_fitting(changes: list[_Change], base: _Change) -> _Change | None:
        whole = (base | change for change in changes)
        return next((each for each in whole if fit_of(replace(settings, **each)).fits), None)

    split: _Change = {"placement": "split", "role_placement": {}}
    nodes = list(_other_nodes(plan, fit, topology))
    quants: list[_Change] = [{"quant": quant} for quant in ("bf16", "q8_0", "q5_k", "q4_0", "q3_k")]
    lengths = _shorter(settings, plan.cache)
    replies: list[_Change] = [{"parallel": count} for count in _powers_below(plan.cache.parallel)]
    divisions: list[_Change] = [{"cpu_experts": None, "device_layers": None}]
    divisions += [{"host_layers": ()}]
    kinds = (divisions, [split], nodes, quants, replies, lengths, [{"kv": "q8_0"}])
    found = [change for kind in kinds if (change := first_fitting(kind, {}))]
    if not found:
        layouts = ({}, split, *(split | change for change in nodes))
        smallest = {"quant": "q4_0", "head_quant": "q4_0", "kv": "q8_0"}
        bases = (
            layout | formats for formats in (quants[1], quants[3], smallest) for layout in layouts
        )
        caches = [{}, *replies, *lengths]
        # Most bases fail even with the smallest cache, which one plan shows.
        hopeful = (base for base in bases if first_fitting(caches[-1:], base))
        if (base := next(hopeful, None)) and (change := first_fitting(caches, base)):
            found = [change]
    return tuple(_describe(change, settings) for change in found)


def _powers_below(limit: int, least: int = 1) -> list[int]:
    """The powers of two from `least` to just below `limit`, largest first."""
    return [1 << bits for bits in reversed(range((limit - 1).bit_length())) if 1 << bits >= least]


def _shorter(settings: Settings, cache: CachePlan) -> list[_Change]:
    """Ever smaller pools. The context gives way only once the pool is down to one of them."""
    contexts = _powers_below(cache.context, PAGE)
    if settings.cache_tokens is None:
        return [{"context": context} for context in contexts]
    sizes = (*_powers_below(cache.tokens, cache.context + 1), cache.context)
    return [
        *({"cache_tokens": size} for size in sizes if size < cache.tokens),
        *({"context": context, "cache_tokens": context} for context in contexts),
    ]


def _other_nodes(plan: LoadPlan, fit: Fit, topology: Topology) -> Iterator[_Change]:
    """Every node, else the nodes that are not short of memory, else the roomiest alone."""
    if (placed := plan.placed_part) is None:
        return
    plan = placed
    short = {pool.node for pool in fit.pools if not (pool.fits or pool.host)}
    choices = (
        topology.cpu_nodes,
        tuple(dict.fromkeys(each.node for each in plan.shards if each.memory_node not in short)),
        (max(topology.cpu_nodes, key=lambda node: topology.node(node).available_bytes),),
    )
    for nodes in dict.fromkeys(choices):
        if nodes and nodes != tuple(shard.node for shard in plan.shards):
            yield {"nodes": nodes, "cpus": ()}


def _describe(change: _Change, settings: Settings) -> str:
    def phrase(key: str, value: object) -> str:
        if key in ("cpu_experts", "device_layers", "host_layers"):
            return f"{key} auto"
        if not value:
            return f"no {key}"
        return f"{key} {','.join(map(str, value)) if isinstance(value, tuple) else value}"

    return " and ".join(
        phrase(key, value) for key, value in change.items() if value != getattr(settings, key)
    )
