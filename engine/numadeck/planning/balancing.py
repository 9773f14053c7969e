"""Divides consecutive layers among machines, so that they fit and the slowest is quickest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

_HALVINGS = 60


@dataclass(frozen=True, slots=True)
class Stage:
    """One machine. Its costs are those of the layers from a start to a stop."""

    room: int
    size: Callable[[int, int], float]
    seconds: Callable[[int, int], float]


def balance(stages: Sequence[Stage], cuts: Sequence[int]) -> list[int]:
    """Where each stage stops. `cuts` runs from 0 to the number of layers.

    Every stage takes some layers. What cannot fit overfills them all alike.
    """

    def fill(fullness: float, most_s: float) -> list[int] | None:
        def takes(stage: Stage, start: int, stop: int) -> bool:
            fits = stage.size(start, stop) <= fullness * max(stage.room, 1)
            return fits and stage.seconds(start, stop) <= most_s

        stops, at = [0], 0
        for later, stage in zip(reversed(range(1, len(stages))), stages, strict=False):
            at += 1
            while at + later + 1 < len(cuts) and takes(stage, stops[-1], cuts[at + 1]):
                at += 1
            stops.append(cuts[at])
        stops.append(cuts[-1])
        pairs = zip(stages, pairwise(stops), strict=True)
        return stops[1:] if all(takes(stage, *layers) for stage, layers in pairs) else None

    longest_s = max(stage.seconds(0, cuts[-1]) for stage in stages)
    fullest = max(stage.size(0, cuts[-1]) / max(stage.room, 1) for stage in stages)
    fullness = least(lambda share: fill(share, longest_s) is not None, 1.0, 2 * fullest + 1)
    most_s = least(lambda seconds: fill(fullness, seconds) is not None, 0.0, longest_s)
    stops = fill(fullness, most_s)
    assert stops is not None
    return stops


def least(is_enough: Callable[[float], bool], low: float, high: float) -> float:
    """By bisection. It is `high` if nothing less is enough."""
    if is_enough(low):
        return low
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high
