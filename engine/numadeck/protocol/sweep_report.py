"""What a sweep varies and finds. Plain data, safe to import in the window."""

import math
from typing import Literal, NamedTuple

import msgspec

from numadeck.errors import SettingsError
from numadeck.protocol.bench_report import Workload
from numadeck.protocol.quality_report import Estimate
from numadeck.settings import SETTINGS
from numadeck.settings.readers import word

WORKLOAD_AXES = ("depth", "prefill", "decode", "users")
MOST_POINTS = 256
_NEAR_THE_BEST = 0.9
_FLAT = 0.8  # A curve that stays above this share of its best has no knee.

Rate = Literal["decode_tps", "prefill_tps"]


class Axis(msgspec.Struct, frozen=True):
    name: str  # Of a setting, or one of `WORKLOAD_AXES`.
    values: tuple[str, ...]  # As they are typed.

    @property
    def numbers(self) -> list[int] | None:
        is_count = all(each.isdecimal() for each in self.values) and self.name not in (
            "nodes",
            "cpus",
        )
        return [int(each) for each in self.values] if is_count else None

    def __str__(self) -> str:
        has_commas = any("," in each for each in self.values)
        return f"{self.name}={'|'.join(self.values) + '|' if has_commas else ','.join(self.values)}"


def parse_axis(text: str) -> Axis:
    """From NAME=A,B. Values that hold commas are separated by | instead."""
    name, _, listed = text.partition("=")
    name = {"prompt": "prefill"}.get(word(name), word(name))
    if name not in (*WORKLOAD_AXES, *SETTINGS):
        raise SettingsError(
            f"{text.partition('=')[0].strip()!r:.80} cannot be varied.",
            f"Give a setting or one of {', '.join(WORKLOAD_AXES)}, as in threads=1,2,4.",
        )
    values = (each.strip() for each in listed.split("|" if "|" in listed else ","))
    axis = Axis(name, tuple(dict.fromkeys(filter(None, values))))
    if not axis.values or max(map(len, axis.values)) > 4096:
        raise SettingsError(f"{name} has no usable values.", f"List them, as in {name}=A,B.")
    return Axis(name, tuple(map(str, sorted(set(axis.numbers))))) if axis.numbers else axis


class SweepRequest(msgspec.Struct, frozen=True):
    axes: tuple[Axis, ...]  # The first runs across. Each value of the second makes a curve.
    workload: Workload = msgspec.field(default_factory=Workload)

    def __post_init__(self) -> None:
        if not 1 <= len({axis.name for axis in self.axes}) == len(self.axes) <= 2:
            raise SettingsError("A sweep varies one thing, or two different ones.")
        if self.size > MOST_POINTS:
            raise SettingsError(
                f"The sweep has {self.size:,} points.", f"List values for at most {MOST_POINTS}."
            )

    @property
    def size(self) -> int:
        return math.prod(len(axis.values) for axis in self.axes)


class Point(msgspec.Struct, frozen=True, omit_defaults=True):
    values: tuple[str, ...]  # One for each axis.
    decode_tps: Estimate | None = None
    prefill_tps: Estimate | None = None
    ceiling_tps: float | None = None  # Of decoding, for all its users together.
    note: str = ""  # Why it was not measured.


class Spot(NamedTuple):
    place: int  # Among the first axis's values.
    rate: Estimate
    ceiling: float | None


class Curve(NamedTuple):
    name: str  # Empty if it is the only one.
    spots: list[Spot]
    knee: Spot | None


class SweepReport(msgspec.Struct, frozen=True):
    request: SweepRequest
    model: str  # For display.
    points: tuple[Point, ...] = ()
    outcome: Literal["running", "complete", "cancelled"] = "running"

    def curves(self, rate: Rate) -> list[Curve]:
        across, *others = self.request.axes
        names = {(value,): f"{axis.name} {value}" for axis in others for value in axis.values}
        curves = []
        for rest, name in names.items() or [((), "")]:
            spots = [
                Spot(across.values.index(point.values[0]), own, point.ceiling_tps)
                for point in self.points
                if point.values[1:] == rest and (own := getattr(point, rate))
            ]
            spots.sort(key=lambda spot: spot.place)
            is_whole = across.numbers and self.outcome != "running"
            curves.append(Curve(name, spots, _knee(spots) if is_whole else None))
        return curves


def _knee(spots: list[Spot]) -> Spot | None:
    """Where a rising curve comes within a tenth of its best, or a falling one leaves that."""
    if len(spots) < 3:
        return None
    top = max(spot.rate.value for spot in spots)
    if min(spot.rate.value for spot in spots) > _FLAT * top:
        return None
    near = [spot for spot in spots if spot.rate.value >= _NEAR_THE_BEST * top]
    knee = near[-1] if near[0] is spots[0] else near[0]
    return None if knee is spots[0] or knee is spots[-1] else knee
