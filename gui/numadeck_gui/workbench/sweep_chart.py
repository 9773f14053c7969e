"""A sweep's curves, with their error bars, ceilings and knees."""

from collections.abc import Sequence
from typing import Any

import pyqtgraph as pg

from numadeck.protocol.figures import round_limit
from numadeck.protocol.sweep_report import Curve, Rate, SweepReport
from numadeck_gui.charts.chart import Chart, Key, pen, quarters
from numadeck_gui.formatting import short_name
from numadeck_gui.shell import theme

_MOST_TICKS = 8
_BARS_WIDTH = 0.7
_FAR_ABOVE = 2.5  # A ceiling beyond this would flatten the curves.


class SweepChart(Chart):
    """Values stand evenly apart, whatever their size, since most lists of them double."""

    def __init__(self, title: str, rate: Rate) -> None:
        self.report: SweepReport | None = None
        self.curves: list[Curve] = []
        self._rate = rate
        super().__init__(title, "Nothing has been measured.", "")
        self.unit.setText("tok/s")
        self._items: list[Any] = []

    def show_report(self, report: SweepReport) -> None:
        self.report = report
        self.refresh()

    def draw(self) -> bool:
        while self._items:
            self.plot.removeItem(self._items.pop())
        self.curves = self.report.curves(self._rate) if self.report else []
        if self.report is None or not (spots := [s for each in self.curves for s in each.spots]):
            return False
        colours, across = theme.current(), self.report.request.axes[0]
        most = max(spot.rate.value + spot.rate.error for spot in spots)
        ceilings = [each.ceiling for each in spots if each.ceiling and self._rate == "decode_tps"]
        near = [each for each in ceilings if each <= _FAR_ABOVE * most]
        near = near[:1] if across.name == "users" else near  # It soon leaves any scale.
        top = round_limit(1.05 * max([most, *near]))
        self.set_range(-0.45, len(across.values) - 0.55, top)
        self.set_ticks("left", quarters(top))
        ticks = [(float(at), short_name(value)[:16]) for at, value in enumerate(across.values)]
        self.set_ticks("bottom", ticks[:: -(-len(ticks) // _MOST_TICKS)])
        self.x_caption.setText(across.name.replace("_", " ").capitalize())
        for at, curve in enumerate(self.curves):
            self._draw_curve(curve, at, bool(ceilings), is_joined=bool(across.numbers))
        keys = [
            Key(c.name, colours.series(at), "line") for at, c in enumerate(self.curves) if c.name
        ]
        self.legend.show_keys(keys + [Key("Ceiling", colours.tone("muted"), "dashes")] * bool(near))
        knees = dict.fromkeys(across.values[c.knee.place] for c in self.curves if c.knee)
        notes = [f"○ Knee at {', '.join(knees)}"] * bool(knees)
        notes += ["The ceiling is far above"] * bool(ceilings and not near)
        self.note.show_text(
            " · ".join(notes), detail="The knee is where a curve is within a tenth of its best."
        )
        return True

    def _draw_curve(self, curve: Curve, at: int, has_ceiling: bool, *, is_joined: bool) -> None:
        colour, spots = theme.current().series(at), curve.spots
        width = _BARS_WIDTH / len(self.curves)
        shift = 0 if is_joined else (at + 0.5) * width - _BARS_WIDTH / 2
        points = [(spot.place + shift, spot.rate.value) for spot in spots]
        limits = [(spot.place + shift, spot.ceiling) for spot in spots if spot.ceiling]
        if is_joined:
            self._line(points, pen=pen(colour, 2))
        elif points:  # Nothing lies between two formats, so they get bars.
            xs, heights = zip(*points, strict=True)
            fill = theme.blend(colour, 0.45)
            bars = pg.BarGraphItem(x=xs, height=heights, width=0.92 * width, brush=fill, pen=fill)
            self._items.append(self.add(bars, -1))
            limits = [(x + side * width / 2, y) for x, y in limits for side in (-1, 1)]
        errors = [
            (spot.place + shift, spot.rate.value + side * spot.rate.error)
            for spot in spots
            for side in (-1, 1)
        ]
        self._line(errors, pen=pen(colour, 1.5), connect="pairs")
        if has_ceiling:
            dashes = pen(theme.blend(colour, 0.75), dashed=True)
            self._line(limits, pen=dashes, connect="all" if is_joined else "pairs")
        dots = [{"pos": each, "size": 8, "brush": colour, "pen": None} for each in points]
        if knee := curve.knee:
            ring = {"size": 18, "brush": pg.mkBrush(None), "pen": pen(theme.current().text, 1.5)}
            dots.append({"pos": (knee.place, knee.rate.value), **ring})
        self._items.append(self.add(pg.ScatterPlotItem(dots), 2))

    def _line(self, points: Sequence[tuple[float, float]], **look: object) -> None:
        xs, ys = [x for x, _ in points], [y for _, y in points]
        self._items.append(self.add(pg.PlotCurveItem(xs, ys, antialias=True, **look)))
