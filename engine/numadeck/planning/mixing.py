"""The mixed plan: q4_0, with the most sensitive matrices raised to q8_0 within a budget."""

from collections.abc import Mapping

from numadeck.architectures.program import Program
from numadeck.checkpoints.checkpoint import Checkpoint
from numadeck.errors import FitError
from numadeck.formats import Format
from numadeck.hardware.devices import ResolvedDevice
from numadeck.hardware.machine import Topology
from numadeck.planning.fit import shard_weight_bytes
from numadeck.planning.plan import LoadPlan, WeightPlan
from numadeck.planning.planner import build_plan
from numadeck.settings import Settings
from numadeck.units import format_bytes


def rounded_to_4_bits(plan: LoadPlan) -> list[WeightPlan]:
    """The matrices that loading rounds to q4_0, unlike those that it keeps from the source."""
    return [each for each in plan.weights if each.format == "q4_0" != each.source_encoding]


def raisable(plan: LoadPlan) -> list[WeightPlan]:
    """Those of them in the layers. `head_quant` alone decides the embedding and the head."""
    return [each for each in rounded_to_4_bits(plan) if each.layer is not None]


def choose_raised(
    checkpoint: Checkpoint,
    program: Program,
    settings: Settings,
    topology: Topology,
    device: ResolvedDevice,
    sensitivity: Mapping[str, float] | None,
) -> dict[str, Format]:
    """The formats that spend `settings.weight_budget` on the most error removed for a byte.

    Before any `sensitivity` is measured, the smallest matrices stand in, to show the size.
    """
    if settings.weight_budget is None:
        return {}
    base = build_plan(checkpoint, program, settings, topology, device)
    least = sum(shard_weight_bytes(base))
    if least > settings.weight_budget:
        raise FitError(
            f"The weights take {format_bytes(least)} ({least:,} bytes) before any is raised, "
            f"but weight_budget is {format_bytes(settings.weight_budget)}.",
            "Raise weight_budget, or set quant and head_quant to q4_0.",
            setting="weight_budget",
        )
    low = {each.name: sum(each.shard_bytes) for each in raisable(base)}
    high = build_plan(checkpoint, program, settings, topology, device, dict.fromkeys(low, "q8_0"))
    costs = {
        each.name: sum(each.shard_bytes) - low[each.name]
        for each in high.weights
        if each.name in low
    }
    gains = sensitivity or dict.fromkeys(costs, 1.0)
    raised: dict[str, Format] = {}
    left = settings.weight_budget - least
    for name in sorted(costs, key=lambda name: -gains[name] / max(costs[name], 1)):
        if costs[name] <= left:
            raised[name] = "q8_0"
            left -= costs[name]
    return raised
