"""Benchmarks every combination of the values of one or two things."""

from collections.abc import Callable
from contextlib import closing
from itertools import product
from typing import NamedTuple

from msgspec.structs import replace

from numadeck.errors import CancelledError, NumadeckError, SettingsError
from numadeck.loading.inspection import Inspection, inspect_settings, preview_load
from numadeck.monitor import Monitor, WarnsOnce
from numadeck.planning.ceiling import Bandwidth, decode_ceiling
from numadeck.planning.review import require_fit
from numadeck.planning.traffic import count_traffic
from numadeck.protocol.bench_report import Workload
from numadeck.protocol.figures import estimate_rate
from numadeck.protocol.sweep_report import WORKLOAD_AXES, Point, SweepReport, SweepRequest
from numadeck.runtime.meter import Meter
from numadeck.runtime.runner import Runner
from numadeck.settings import Settings
from numadeck.settings.parser import parse_settings
from numadeck.text.model_text import ModelText
from numadeck.tuning.bench import with_room
from numadeck.tuning.recording import Recorder
from numadeck.tuning.replies import reply_rates
from numadeck.tuning.rig import Rig

_WITHOUT_A_LOAD = (*WORKLOAD_AXES, "threads", "batch", "kv", "parallel", "context", "cache_tokens")
_REPLY_ROOM = 256  # Tokens for a bundled prompt.


class Stop(NamedTuple):
    values: tuple[str, ...]
    settings: Settings
    workload: Workload


def itinerary(settings: Settings, request: SweepRequest) -> list[Stop]:
    """In the order that needs the fewest loads. A wrong value is refused here, before any."""
    across = request.axes[0]
    axes = sorted(request.axes, key=lambda axis: (axis.name in _WITHOUT_A_LOAD, axis is across))
    stops = []
    for combination in product(*(axis.values for axis in axes)):
        given = {axis.name: value for axis, value in zip(axes, combination, strict=True)}
        counts = {name: _count(name, given[name]) for name in given if name in WORKLOAD_AXES}
        own = parse_settings({k: v for k, v in given.items() if k not in counts}, settings)
        values = tuple(given[axis.name] for axis in request.axes)
        stops.append(Stop(values, own, replace(request.workload, **counts)))
    workloads = [stop.workload for stop in stops]
    if any(stop.settings.draft for stop in stops):
        if any(each.depth for each in workloads):
            raise SettingsError(
                "A draft is measured on real replies, which start from an empty cache.",
                "Leave the depth at 0, or turn draft off.",
            )
        workloads += [replace(each, depth=_REPLY_ROOM) for each in workloads]
    roomy = [stop._replace(settings=with_room(stop.settings, *workloads)) for stop in stops]
    if all(axis.name != "parallel" for axis in axes):
        return roomy
    return [_seated(own, stop.settings.parallel) for own, stop in zip(roomy, stops, strict=True)]


def _seated(stop: Stop, parallel: int) -> Stop:
    """Users beyond `parallel` would wait, and add nothing to the rate."""
    workload = replace(stop.workload, users=min(stop.workload.users, parallel))
    return Stop(stop.values, replace(stop.settings, parallel=parallel), workload)


def _count(name: str, text: str) -> int:
    if not (text.isdecimal() and len(text) < 9):
        raise SettingsError(
            f"{name} cannot be {text!r:.80}.", "Give a whole number of up to 8 digits."
        )
    return int(text)


def sweep(
    settings: Settings,
    request: SweepRequest,
    bandwidth: Bandwidth | None,
    recorder: Recorder,
    monitor: Monitor,
    on_update: Callable[[SweepReport], None] = lambda report: None,
    meter: Meter | None = None,
) -> SweepReport:
    """A cancel ends it with what it has, instead of raising."""
    stops = itinerary(settings, request)
    bench = _Bench(any(stop.settings.draft for stop in stops), bandwidth, meter, WarnsOnce(monitor))
    with closing(bench):
        names = dict.fromkeys(stop.settings.model for stop in stops)
        name = (
            bench.open(stops[0].settings).checkpoint.name if len(names) == 1 else "Several models"
        )
        report = SweepReport(request, name)
        try:
            for done, stop in enumerate(stops):
                monitor.progress("Sweeping", done, len(stops), "steps")
                report = replace(report, points=(*report.points, bench.measure(stop)))
                recorder.sweep(settings, report, bench.runner)
                on_update(report)
            report = replace(report, outcome="complete")
        except CancelledError:
            report = replace(report, outcome="cancelled")
        monitor.progress("Sweeping", len(stops), len(stops), "steps")
        recorder.sweep(settings, report, bench.runner)
    return report


class _Bench:
    def __init__(
        self,
        uses_replies: bool,
        bandwidth: Bandwidth | None,
        meter: Meter | None,
        monitor: WarnsOnce,
    ) -> None:
        self.runner: Runner | None = None  # Of the latest point, if that was measured.
        self._uses_replies, self._bandwidth = uses_replies, bandwidth
        self._meter, self._monitor = meter, monitor
        self._opened: tuple[object, Inspection, Rig] | None = None

    def open(self, settings: Settings) -> Inspection:
        return self._open(settings)[0]

    def close(self) -> None:
        if self._opened:
            self._opened[2].close()
        self._opened = self.runner = None

    def measure(self, stop: Stop) -> Point:
        self.runner = None
        try:
            return self._measure(stop)
        except CancelledError:
            raise
        except NumadeckError as error:
            return Point(stop.values, note=str(error))

    def _open(self, settings: Settings) -> tuple[Inspection, Rig]:
        key = settings.model, settings.task, settings.adapter
        if self._opened is None or self._opened[0] != key:
            self.close()
            inspection = inspect_settings(settings, self._monitor)
            text = inspection.checkpoint.load_text(self._monitor) if self._uses_replies else None
            self._opened = (
                key,
                inspection,
                Rig(inspection, text or ModelText(), self._meter, self._monitor),
            )
        return self._opened[1:]

    def _measure(self, stop: Stop) -> Point:
        (inspection, rig), workload = self._open(stop.settings), stop.workload
        preview = preview_load(inspection, stop.settings, rig.credit(), monitor=self._monitor)
        require_fit(preview.review, stop.settings)
        for warning in preview.warnings:
            self._monitor.warn(warning)
        draft = inspection.draft_for(stop.settings, self._monitor)
        wanted = inspection.tensors_here(preview.review.plan, draft)
        inspection.checkpoint.fetch(self._monitor.parent, wanted)
        rig.switch(preview)
        report = rig.bench(workload)
        decodes, prefills = report.decode_samples, report.prefill_samples
        if self._uses_replies and decodes:
            decodes = reply_rates(rig.runner, workload, self._monitor)
        self.runner = rig.runner
        return Point(
            stop.values,
            estimate_rate(decodes) if decodes else None,
            estimate_rate(prefills) if prefills else None,
            self._ceiling(rig.runner, workload),
        )

    def _ceiling(self, runner: Runner, workload: Workload) -> float | None:
        """Users share the weights, and each has a cache of its own."""
        plan, users = runner.preview.review.plan, workload.users
        traffic = count_traffic(plan, runner.backend.program, workload.depth + workload.decode // 2)
        if not (ceiling := self._bandwidth and decode_ceiling(plan, traffic, self._bandwidth)):
            return None
        return (
            users * ceiling.bytes_per_second / (traffic.weight_bytes + users * traffic.cache_bytes)
        )
