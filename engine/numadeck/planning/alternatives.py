"""Changes to the settings that would make a plan fit."""

from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from numadeck.hardware.machine import Topology
from numadeck.planning.fit import Fit
from numadeck.planning.footprint import CACHE_TILE
from numadeck.planning.plan import LoadPlan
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
    halvings = range((plan.cache.context - 1).bit_length() - 1, CACHE_TILE.bit_length() - 2, -1)
    contexts: list[_Change] = [{"context": 1 << bits} for bits in halvings]
    quants: list[_Change] = [{"quant": quant} for quant in ("bf16", "q8_0", "q4_0")]
    kinds = ([split], nodes, quants, contexts, [{"kv": "q8_0"}])
    found = [change for kind in kinds if (change := first_fitting(kind, {}))]
    if not found:
        layouts = ({}, split, *(split | change for change in nodes))
        smallest = {"quant": "q4_0", "head_quant": "q4_0", "kv": "q8_0"}
        bases = (layout | formats for formats in (*quants[1:], smallest) for layout in layouts)
        # Most bases fail even with the shortest context, which one plan shows.
        hopeful = (base for base in bases if first_fitting(contexts[-1:] or [{}], base))
        if (base := next(hopeful, None)) and (change := first_fitting([{}, *contexts], base)):
            found = [change]
    return tuple(_describe(change, settings) for change in found)


def _other_nodes(plan: LoadPlan, fit: Fit, topology: Topology) -> Iterator[_Change]:
    """Every node, else the nodes that are not short of memory, else the roomiest alone."""
    if not plan.abilities.places_memory:
        return
    short = {pool.node for pool in fit.pools if not pool.fits}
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
        if not value:
            return f"no {key}"
        return f"{key} {','.join(map(str, value)) if isinstance(value, tuple) else value}"

    return " and ".join(
        phrase(key, value) for key, value in change.items() if value != getattr(settings, key)
    )
