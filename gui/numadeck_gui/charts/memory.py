"""The engine's memory over time, stacked by node."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyqtgraph as pg
from PySide6.QtGui import QBrush

from numadeck.protocol.figures import round_limit
from numadeck_gui.charts.chart import Chart, Key, pen, quarters, time_axis
from numadeck_gui.formatting import host_name
from numadeck_gui.model.state import State
from numadeck_gui.model.telemetry import Mark
from numadeck_gui.node_colours import device_colour, host_colour, node_colour
from numadeck_gui.shell import theme
from numadeck_gui.widgets.text import text_width


class MemoryChart(Chart):
    def __init__(self, state: State) -> None:
        super().__init__("Memory", "Load a model to watch each node fill.", "Since the first load")
        self._state = state
        self.areas: dict[int, Any] = {}
        self.device_curves: dict[str, Any] = {}
        self.utilization_curve = self.add(pg.PlotCurveItem(connect="finite", antialias=True), 1)
        self.mark_lines = self.add(pg.PlotCurveItem(connect="pairs"), 3)
        self._mark_labels: list[Any] = []

    def draw(self) -> bool:
        telemetry, colours = self._state.telemetry, theme.current()
        if len(points := telemetry.memory) < 2:
            return False
        nodes = sorted({node for point in points for node in point.node_bytes})
        times = np.array([point.time_s for point in points])
        sizes = [[point.node_bytes.get(node, 0) for point in points] for node in nodes]
        stacked = np.cumsum(np.array(sizes, float), axis=0)
        devices = sorted({name for point in points for name in point.device_bytes})
        hosts = list(dict.fromkeys(name for point in reversed(points) for name in point.host_bytes))
        elsewhere = [point.device_bytes | point.host_bytes for point in points]
        on_devices = np.array([[*map(each.get, devices + hosts)] for each in elsewhere], float)
        utilization = np.array([point.utilization for point in points], float)

        left, right, ticks = time_axis(times[-1], shortest=12, longest=600)
        shown = slice(max(int(times.searchsorted(left)) - 1, 0), None)
        peak = max(
            stacked[:, shown].max(initial=1), np.nan_to_num(on_devices[shown]).max(initial=0)
        )
        unit, size = ("GiB", 2**30) if peak > 800 * 2**20 else ("MiB", 2**20)
        top = round_limit(1.2 * peak / size)
        self.unit.setText(unit)
        self.set_range(left, right, top)
        self.set_ticks("bottom", ticks)
        self.set_ticks("left", quarters(top))

        keys = []
        for place, node in enumerate(nodes):
            if node not in self.areas:
                self.areas[node] = self.add(pg.PlotCurveItem(antialias=True, fillLevel=0))
            colour = node_colour(self._state.topology, node)
            # Each area reaches down to zero, behind the one below it.
            self.areas[node].setZValue(-1 - place / len(nodes))
            look = {"pen": pen(colour, 1.5), "brush": theme.blend(colour, 0.3)}
            self.areas[node].setData(times[shown], stacked[place, shown] / size, **look)
            keys.append(Key(f"Node {node}", colour))
        for node, area in self.areas.items():
            area.setVisible(node in nodes)

        for name, own in zip(devices + hosts, on_devices.T, strict=True):
            if name not in self.device_curves:
                curve = pg.PlotCurveItem(connect="finite", antialias=True)
                self.device_curves[name] = self.add(curve, 2)
            if name in hosts:
                colour = host_colour(self._state.topology, hosts.index(name))
                label = host_name(name)
            else:
                colour = device_colour(self._state.topology, name)
                label = name if devices[1:] else "GPU memory"
            self.device_curves[name].setData(times, own / size, pen=pen(colour, 2))
            keys.append(Key(label, colour, "line"))
        for name, curve in self.device_curves.items():
            curve.setVisible(name in devices + hosts)
        has_load = bool(np.isfinite(utilization[shown]).any())
        self.utilization_curve.setVisible(has_load)
        if has_load:
            self.utilization_curve.setData(times, utilization * top / 100, pen=pen(colours.text))
            keys.append(Key("GPU busy", colours.tone("text"), "line"))
        self.set_ticks("right", quarters(top, 100 / top, "%") if has_load else [])
        self.legend.show_keys(keys)
        self._draw_marks(
            [mark for mark in telemetry.marks if mark.time_s >= left], right - left, top
        )
        return True

    def _draw_marks(self, marks: Sequence[Mark], span: float, top: float) -> None:
        colours = theme.current()
        times = [mark.time_s for mark in marks for _ in (0, top)]
        self.mark_lines.setData(times, [0, top] * len(marks), pen=pen(colours.faint, dashed=True))
        seconds_per_pixel = span / max(self.view.width() - 50, 1)
        labelled, free_from = [], -math.inf
        for mark in marks:
            if mark.time_s >= free_from:
                labelled.append(mark)
                free_from = mark.time_s + (text_width(mark.label, "small") + 6) * seconds_per_pixel
        while len(self._mark_labels) < len(labelled):
            self._mark_labels.append(label := self.add(pg.TextItem(anchor=(0, 0)), 4))
            label.setFont(theme.font("small"))
            label.textItem.document().setDocumentMargin(2)
        for at, label in enumerate(self._mark_labels):
            label.setVisible(at < len(labelled))
            if at < len(labelled):
                label.fill = QBrush(theme.blend(colours.tone("muted"), 0.16))
                label.setText(labelled[at].label, colours.muted)
                label.setPos(labelled[at].time_s, top)
