"""Decode and prefill speed, and the share of drafted tokens that were kept."""

import math
from collections.abc import Callable, Iterable

import pyqtgraph as pg
from PySide6.QtGui import QColor

from numadeck.protocol.figures import round_limit
from numadeck_gui.charts.chart import Chart, Key, pen, quarters, time_axis
from numadeck_gui.formatting import rate
from numadeck_gui.link.session import Session
from numadeck_gui.model.state import State
from numadeck_gui.model.telemetry import WorkPoint
from numadeck_gui.shell import theme
from numadeck_gui.widgets.controls import Button, set_available


class _WorkChart(Chart):
    """Pauses are left out, or a short reply would be a sliver between long gaps."""

    def __init__(self, state: State, title: str, empty_text: str) -> None:
        super().__init__(title, empty_text, "Time at work")
        self._state = state
        self.curve = self.add(pg.PlotCurveItem(connect="finite", antialias=True, fillLevel=0), -1)

    def _scroll(self) -> tuple[float, float, list[WorkPoint]]:
        work = self._state.telemetry.work
        left, right, ticks = time_axis(work[-1].end_s, shortest=4, longest=60)
        self.set_ticks("bottom", ticks)
        return left, right, [point for point in work if point.end_s > left]

    def _trace(
        self, points: Iterable[WorkPoint], read: Callable[[WorkPoint], float | None], colour: str
    ) -> None:
        self.curve.setData(
            *_lines((point.run, point, read(point)) for point in points),
            pen=pen(colour, 2),
            brush=theme.blend(QColor(colour), 0.14),
        )


def _lines(
    samples: Iterable[tuple[object, WorkPoint, float | None]],
) -> tuple[list[float], list[float]]:
    """Times and values for one curve, which is broken wherever the first item changes."""
    times: list[float] = []
    values: list[float] = []
    line = None
    for owner, point, value in samples:
        if value is None:
            continue
        if owner != line:
            times += [point.start_s, point.start_s]
            values += [math.nan, value]
        times.append(point.end_s)
        values.append(value)
        line = owner
    return times[1:], values[1:]


def explain_ceiling(state: State) -> str:
    meaning = (
        "The ceiling is the decode speed that memory would allow each user at the bandwidth last "
        "measured, if each step read the weights once."
    )
    if not state.is_above_ceiling:
        return meaning
    if state.is_drafting:
        return f"{meaning} Drafting passes it, because one reading serves several tokens."
    return (
        f"{meaning} Decode was faster: either the machine was busy during that measurement, "
        "or the CPU's caches hold part of the model."
    )


class ThroughputChart(_WorkChart):
    def __init__(self, session: Session) -> None:
        empty_text = "Send a message to measure prefill and decode."
        super().__init__(session.state, "Throughput", empty_text)
        self._session = session
        self.measure = Button("Measure again", session.measure_bandwidth, kind="link")
        self.measure.setFont(theme.font("small"))
        self.measure.setObjectName("slim")
        self.measure.hide()
        self.footer.addWidget(self.measure)
        session.requests.work_changed.connect(self._show_note)
        self.prefill_dots = self.add(pg.ScatterPlotItem(size=7, pen=None), 2)
        self.user_lines = self.add(pg.PlotCurveItem(connect="finite", antialias=True), 1)
        self.ceiling_line = self.add(pg.PlotCurveItem())
        self.unit.setText("tok/s")

    def draw(self) -> bool:
        colours, ceiling = theme.current(), self._state.ceiling
        limit = ceiling.tokens_per_second if ceiling else 0
        self._show_note()
        if not self._state.telemetry.work:
            return False
        left, right, points = self._scroll()
        fastest = max(limit, *(point.decode_tps or 0 for point in points))
        top = round_limit(1.08 * fastest or 1)
        self.set_range(left, right, top)
        self.set_ticks("left", quarters(top) if fastest else [(0, "    ")])
        self._trace(points, lambda point: point.decode_tps, colours.accent)
        shares = [(user, at) for at, point in enumerate(points) for user in point.reply_tps]
        # A user's line lasts while its samples follow one another.
        user_lines = _lines(
            ((user, at - order), points[at], points[at].reply_tps[user])
            for order, (user, at) in enumerate(sorted(shares))
        )
        self.user_lines.setData(*user_lines, pen=pen(colours.good, 1.5))

        # Prefill is often ten times faster than decode, so it has the right axis to itself.
        prefills = {point.end_s: point.prefill_tps for point in points if point.prefill_tps}
        scale = round_limit(1.08 * max(prefills.values(), default=0)) / top
        heights = [value / scale for value in prefills.values()]
        self.prefill_dots.setData(list(prefills), heights, brush=colours.tone("text"))
        self.set_ticks("right", quarters(top, scale) if prefills else [])

        self.ceiling_line.setVisible(ceiling is not None)
        # Earlier loads had ceilings of their own.
        span = [max(left, self._state.telemetry.model_start_s), right]
        self.ceiling_line.setData(span, [limit] * 2, pen=pen(colours.muted, dashed=True))
        total = Key("Total" if shares else "Decode", colours.tone("accent"), "line")
        keys = [total] if fastest else []
        keys += [Key("Each", colours.tone("good"), "line")] if shares else []
        keys += [Key("Ceiling", colours.tone("muted"), "dashes")] if ceiling else []
        self.legend.show_keys([*keys, Key("Prefill (right)", colours.tone("text"), "dot")])
        return True

    def _show_note(self) -> None:
        state, ceiling = self._state, self._state.ceiling
        is_doubtful = state.is_above_ceiling and not state.is_drafting
        text = f"Ceiling {rate(ceiling.tokens_per_second)}: {ceiling.bottleneck}" if ceiling else ""
        if is_doubtful:
            text = "Faster than the measured bandwidth"
        self.note.show_text(text, detail=f"{text}. {explain_ceiling(state)}" if text else "")
        self.measure.setVisible(is_doubtful)
        set_available(self.measure, self._session.obstacle_to_probe, "Measure memory bandwidth")


class AcceptanceChart(_WorkChart):
    def __init__(self, state: State) -> None:
        super().__init__(state, "Drafts accepted", "Send a message to see how many are kept.")

    def draw(self) -> bool:
        if all(point.acceptance is None for point in self._state.telemetry.work):
            return False
        left, right, points = self._scroll()
        self.set_range(left, right, 1)
        self.set_ticks("left", quarters(1, 100, "%"))
        self._trace(points, lambda point: point.acceptance, theme.current().accent)
        return True
