"""Each trial's speed against what it costs: memory, or quality."""

import math
from collections.abc import Iterator
from itertools import pairwise, product
from typing import Literal

import pyqtgraph as pg
from PySide6.QtCore import QEvent, QObject, QPointF, QRectF, Signal
from PySide6.QtGui import QMouseEvent

from numadeck.protocol.figures import round_limit
from numadeck.protocol.quality_report import Estimate
from numadeck.protocol.tune_report import Trial, TuneReport
from numadeck_gui.charts.chart import Chart, Key, pen, quarters
from numadeck_gui.shell import theme
from numadeck_gui.widgets.text import text_width

_LEAST_KL = 1e-5  # A lossless format has no place on a logarithmic axis.
_REACH_PIXELS = 14
_Ticks = list[tuple[float, str]]


def goal_speed(report: TuneReport, trial: Trial) -> Estimate | None:
    return trial.prefill_tps if report.request.goal == "prefill" else trial.decode_tps


class TrialChart(Chart):
    picked = Signal(int)

    def __init__(self, cost: Literal["memory", "quality"]) -> None:
        self.report: TuneReport | None = None
        self.chosen: int | None = None
        self.points: dict[int, tuple[float, float]] = {}
        self._cost = cost
        empty = "No trial has been measured." if cost == "memory" else "No KL has been measured."
        super().__init__(f"Speed and {cost}", empty, "")
        self.frontier = self.add(pg.PlotCurveItem(antialias=True))
        self._limit = self.add(pg.PlotCurveItem())
        self._error_bars = self.add(pg.PlotCurveItem(connect="pairs"), 1)
        self._dots = self.add(pg.ScatterPlotItem(), 2)
        self._labels: list[pg.TextItem] = []
        self.view.viewport().installEventFilter(self)
        self.plot.vb.sigResized.connect(self._label_formats)

    def show_report(self, report: TuneReport, chosen: int | None) -> None:
        self.report, self.chosen, self.points = report, chosen, {}
        self.refresh()

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if isinstance(event, QMouseEvent) and event.type() == QEvent.Type.MouseButtonPress:
            distances = {
                number: (self.place_of(number) - event.position()).manhattanLength()
                for number in self.points
            }
            nearest = min(distances, key=distances.__getitem__, default=None)
            if nearest is not None and distances[nearest] <= _REACH_PIXELS:
                self.picked.emit(nearest)
        return False

    def place_of(self, number: int) -> QPointF:
        in_scene = self.plot.vb.mapViewToScene(QPointF(*self.points[number]))
        return QPointF(self.view.mapFromScene(in_scene))

    def draw(self) -> bool:
        self.points = {}
        if (report := self.report) is None:
            return False
        bars: list[tuple[float, float]] = []
        for trial in report.trials:
            kl = _decade(trial.kl.value) if trial.kl else None
            x = trial.peak_bytes if self._cost == "memory" else kl
            if x is not None and (speed := goal_speed(report, trial)):
                self.points[trial.number] = x, speed.value
                bars += [(x, max(speed.value - speed.error, 0)), (x, speed.value + speed.error)]
        if not self.points:
            return False
        colours, (limit, ticks) = theme.current(), self._cost_axis(report)
        top = round_limit(1.14 * max(y for _, y in bars))
        self.set_range(ticks[0][0], ticks[-1][0], top)
        self.set_ticks("bottom", ticks)
        self.set_ticks("left", quarters(top))
        self.unit.setText(f"{'prefill' if report.request.goal == 'prefill' else 'decode'} tok/s")
        self._error_bars.setData(*map(list, zip(*bars, strict=True)), pen=pen(colours.faint))
        self._limit.setVisible(limit is not None)
        self._limit.setData([limit or 0] * 2, [0, top], pen=pen(colours.bad, dashed=True))
        self._draw_frontier(report, ticks[-1][0])
        self._draw_dots(report)
        self._label_formats()
        keys = [Key("Best", colours.tone("good"), "dot")] * (report.best is not None)
        keys += [Key("Tie", colours.node(1), "dot")] * bool(report.ties)
        keys += [Key("Frontier", colours.tone("accent"), "dot")]
        name = "Cap" if self._cost == "memory" else "Floor"
        keys += [Key(name, colours.tone("bad"), "dashes")] * (limit is not None)
        self.legend.show_keys(keys)
        return True

    def _cost_axis(self, report: TuneReport) -> tuple[float | None, _Ticks]:
        """Where the user's limit lies, and the ticks."""
        costs, request = [x for x, _ in self.points.values()], report.request
        if self._cost == "memory":
            most = max(*costs, request.memory_cap or 0)
            unit, name = (2**30, "GiB") if most >= 2**31 else (2**20, "MiB")
            self.x_caption.setText(f"Peak memory, {name}")
            low, high = 0.9 * min(*costs, request.memory_cap or most) / unit, 1.05 * most / unit
            step = round_limit(high - low) / 4
            ticks = [at * step for at in range(int(low / step), math.ceil(high / step) + 1)]
            return request.memory_cap, [(tick * unit, f"{tick:,g}") for tick in ticks]
        floor = None if request.max_kl is None else _decade(request.max_kl)
        costs += [] if floor is None else [floor]
        powers = range(math.floor(min(costs) - 0.15), math.ceil(max(costs) + 0.15) + 1)
        self.x_caption.setText("KL divergence from the source: further left is closer")
        return floor, [(power, _decade_label(power)) for power in powers]

    def _draw_frontier(self, report: TuneReport, right: float) -> None:
        """The highest speed that each cost buys."""
        members = [self.points[number] for number in report.frontier if number in self.points]
        steps: list[tuple[float, float]] = []
        for x, y in sorted(members, key=lambda point: (point[0], -point[1])):
            if not steps or y > steps[-1][1]:
                steps += [(x, steps[-1][1] if steps else 0), (x, y)]
        steps += [(right, steps[-1][1])] if steps else []
        accent = theme.current().tone("accent")
        wash = pg.mkColor(accent)
        wash.setAlphaF(0.08)
        xs, ys = [x for x, _ in steps], [y for _, y in steps]
        self.frontier.setData(xs, ys, pen=pen(accent), fillLevel=0, brush=wash)

    def _draw_dots(self, report: TuneReport) -> None:
        colours, spots = theme.current(), []
        for number, point in self.points.items():
            colour, size = colours.faint, 8
            if number == report.best:
                colour, size = colours.good, 14
            elif number in report.ties:
                colour, size = colours.nodes[1], 10
            elif number in report.frontier:
                colour, size = colours.accent, 9
            outline = pen(colours.text, 2) if number == self.chosen else pen(colours.surface)
            symbol = "o" if report.trials[number].status == "ok" else "x"
            if symbol == "x":
                colour, size = colours.bad, 11
            spots.append(
                {"pos": point, "size": size, "brush": colour, "pen": outline, "symbol": symbol}
            )
        self._dots.setData(sorted(spots, key=lambda spot: spot["size"] == 14))

    def _label_formats(self) -> None:
        """Name each format once: beside the best trial, or its fastest that has room."""
        if (report := self.report) is None or not self.plot.vb.width() * self.plot.vb.height():
            return
        (left, right), (_, top) = self.plot.viewRange()
        across, up = self.plot.vb.width() / (right - left), self.plot.vb.height() / top
        field = QRectF(left * across, 0, self.plot.vb.width(), self.plot.vb.height())
        dots = {number: QPointF(x * across, y * up) for number, (x, y) in self.points.items()}
        taken = [QRectF(dot, dot).adjusted(-5, -5, 5, 5) for dot in dots.values()]
        for curve in (each for each in (self.frontier, self._limit) if each.isVisible()):
            corners = (QPointF(x * across, y * up) for x, y in zip(*curve.getData(), strict=True))
            taken += (
                QRectF(*ends).normalized().adjusted(-1, -1, 1, 1) for ends in pairwise(corners)
            )
        placed: dict[str, tuple[float, float]] = {}
        for number in sorted(dots, key=lambda each: (each != report.best, -dots[each].y())):
            name = report.trials[number].setup["quant"]
            for box in _boxes_around(dots[number], text_width(name, "small")):
                if (
                    name not in placed
                    and field.contains(box)
                    and not any(map(box.intersects, taken))
                ):
                    placed[name] = box.center().x() / across, box.center().y() / up
                    taken.append(box.adjusted(-6, 0, 6, 0))
        while len(self._labels) < len(placed):
            self._labels.append(self.add(pg.TextItem(anchor=(0.5, 0.5)), 3))
        for label in self._labels[len(placed) :]:
            label.setText("")
        for label, (name, point) in zip(self._labels, placed.items(), strict=False):
            label.setFont(theme.font("small"))
            label.setText(name, color=theme.current().text)
            label.setPos(*point)


def _boxes_around(dot: QPointF, width: float) -> Iterator[QRectF]:
    """Places for a label, the clearest first."""
    aside, askew = width / 2 + 10, width / 2 + 5
    corners = product((-askew, askew), (14, -14))
    for dx, dy in ((0, 16), (aside, 0), (-aside, 0), (0, -15), *corners):
        yield QRectF(dot.x() + dx - width / 2, dot.y() + dy - 7, width, 14)


def _decade(kl: float) -> float:
    return math.log10(max(kl, _LEAST_KL))


def _decade_label(power: int) -> str:
    least = round(math.log10(_LEAST_KL))
    if power < least:
        return ""
    return f"{'≤ ' if power == least else ''}{10.0**power:.{max(-power, 0)}f}"
