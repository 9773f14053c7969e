"""The mixed plan: each matrix climbs through the formats while that is the best use of a byte."""

import heapq
from collections.abc import Iterable, Mapping
from functools import partial

from numadeck.architectures.program import Program
from numadeck.checkpoints.checkpoint import Checkpoint
from numadeck.errors import FitError
from numadeck.formats import FORMATS, Format
from numadeck.hardware.devices import ResolvedDevice
from numadeck.hardware.machine import Topology
from numadeck.planning.fit import shard_weight_bytes
from numadeck.planning.plan import LoadPlan, WeightPlan
from numadeck.planning.planner import build_plan
from numadeck.settings import Settings
from numadeck.units import format_bytes

# No other format has less error for its size.
_LADDER: tuple[Format, ...] = ("iq4_xs", "q4_k", "q5_k", "q6_k", "q8_0")


def calibratable(plan: LoadPlan) -> list[WeightPlan]:
    """The matrices that loading rounds to 6 bits or fewer, unlike those that it keeps."""
    rounded = (each for each in plan.weights if each.format != each.source_encoding)
    return [each for each in rounded if FORMATS[each.format].error]


def raisable(plan: LoadPlan) -> list[WeightPlan]:
    """Those of them in the layers. `head_quant` alone decides the embedding and the head."""
    return [each for each in calibratable(plan) if each.layer is not None]


def choose_raised(
    checkpoint: Checkpoint,
    program: Program,
    settings: Settings,
    topology: Topology,
    device: ResolvedDevice,
    sensitivity: Mapping[str, float] | None,
) -> dict[str, Format]:
    """The formats that spend `settings.weight_budget` on the most error removed for a byte.

    Before any `sensitivity` is measured, all matrices count alike, to show the size.
    """
    if settings.weight_budget is None:
        return {}
    plan_with = partial(build_plan, checkpoint, program, settings, topology, device)
    base = plan_with()
    least = sum(shard_weight_bytes(base))
    if least > settings.weight_budget:
        raise FitError(
            f"The weights take {format_bytes(least)} ({least:,} bytes) before any is raised, "
            f"but weight_budget is {format_bytes(settings.weight_budget)}.",
            "Raise weight_budget, or set quant and head_quant to q3_k.",
            setting="weight_budget",
        )
    floors = {each.name: each for each in raisable(base)}
    widths = {each.name: each.columns for each in program.weights if each.name in floors}
    options = {name: [floor] for name, floor in floors.items()}
    for rung in _LADDER:
        formats = {name: FORMATS[rung].for_width(width) for name, width in widths.items()}
        for planned in plan_with(formats).weights:
            options.get(planned.name, []).append(planned)
    gains = sensitivity or dict.fromkeys(floors, 1.0)
    chosen = _climb(options, gains, settings.weight_budget - least)
    return {name: each.format for name, each in chosen.items() if each is not floors[name]}


def _climb(
    options: Mapping[str, list[WeightPlan]], gains: Mapping[str, float], room: int
) -> dict[str, WeightPlan]:
    chosen = {name: own[0] for name, own in options.items()}
    steps = [step for name in options for step in _steps(options[name], 0, gains[name])]
    heapq.heapify(steps)
    while steps:
        _, name, start, end = heapq.heappop(steps)
        own = options[name]
        if chosen[name] is own[start] and (cost := _cost(own[start], own[end])) <= room:
            chosen[name], room = own[end], room - cost
            for step in _steps(own, end, gains[name]):
                heapq.heappush(steps, step)
    return chosen


def _steps(own: list[WeightPlan], start: int, gain: float) -> Iterable[tuple[float, str, int, int]]:
    """Every way up, with the error that it removes for a byte, negated."""
    for end, option in enumerate(own):
        removed = gain * (FORMATS[own[start].format].error - FORMATS[option.format].error)
        if removed > 0:
            yield -removed / max(_cost(own[start], option), 1), option.name, start, end


def _cost(start: WeightPlan, end: WeightPlan) -> int:
    return sum(end.shard_bytes) - sum(start.shard_bytes)
