"""`numadeck sweep`."""

from typing import Annotated

import typer

from numadeck.cli.exits import checking_flags
from numadeck.cli.flags import AsJson, model_argument
from numadeck.cli.output import print_json, print_table
from numadeck.errors import FitError
from numadeck.monitor import Monitor
from numadeck.protocol.bench_report import Workload
from numadeck.protocol.figures import plain_number, with_error
from numadeck.protocol.sweep_report import Point, Rate, SweepReport, SweepRequest, parse_axis
from numadeck.settings import Settings

_RATES: tuple[Rate, ...] = ("decode_tps", "prefill_tps")
_VARY = "A setting, depth, prefill, decode or users, with its values. Give one or two."


def sweep(
    model: Annotated[str, model_argument()],
    settings: Settings,
    monitor: Monitor,
    vary: Annotated[list[str], typer.Option(metavar="NAME=A,B", help=_VARY)],
    workload: Workload,
    as_json: AsJson = False,
) -> None:
    """Benchmark every combination of the values of one or two things."""
    from numadeck.backends.bandwidth import bandwidth_if_possible
    from numadeck.hardware.devices import resolve_device
    from numadeck.tuning import sweep as sweeping
    from numadeck.tuning.recording import Recorder

    with checking_flags():
        request = SweepRequest(tuple(map(parse_axis, vary)), workload)
        sweeping.itinerary(settings, request)
    bandwidth = bandwidth_if_possible(resolve_device(settings).names, monitor)
    report = sweeping.sweep(settings, request, bandwidth, Recorder(monitor), monitor)
    if as_json:
        points = [_flatten(report, point) for point in report.points]
        print_json({"model": report.model, "outcome": report.outcome, "points": points})
    else:
        print_sweep(report)
    if report.points and all(point.note for point in report.points):
        raise FitError("No point could be measured.", report.points[0].note)


def print_sweep(report: SweepReport) -> None:
    print_table(
        f"{report.model}: {len(report.points)} of {report.request.size} points",
        (*(axis.name for axis in report.request.axes), ">Decode", ">Ceiling", ">Prefill", ""),
        [
            (
                *point.values,
                with_error(point.decode_tps) if point.decode_tps else "",
                plain_number(point.ceiling_tps) if point.ceiling_tps else "",
                with_error(point.prefill_tps) if point.prefill_tps else "",
                point.note or ", ".join(f"knee of {rate[:-4]}" for rate in _knees(report, point)),
            )
            for point in report.points
        ],
    )


def _knees(report: SweepReport, point: Point) -> list[Rate]:
    return [
        rate
        for rate in _RATES
        if any(c.knee and c.knee.rate is getattr(point, rate) for c in report.curves(rate))
    ]


def _flatten(report: SweepReport, point: Point) -> dict[str, object]:
    pairs = zip(report.request.axes, point.values, strict=True)
    values = {axis.name: int(value) if axis.numbers else value for axis, value in pairs}
    flat: dict[str, object] = {**values, "values": values}
    for rate in _RATES:
        own = getattr(point, rate)
        flat |= {rate: own and own.value, f"{rate}_error": own and own.error}
    return flat | {
        "ceiling_tps": point.ceiling_tps,
        "knee": _knees(report, point),
        "note": point.note,
    }
