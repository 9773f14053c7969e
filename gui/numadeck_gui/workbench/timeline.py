"""One token on every worker: a lane for each, grouped by node."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray
from PySide6.QtCore import QEvent, QRectF, Qt
from PySide6.QtGui import (
    QHelpEvent,
    QImage,
    QKeyEvent,
    QMouseEvent,
    QPainter,
    QPaintEvent,
    QWheelEvent,
)
from PySide6.QtWidgets import QFrame, QToolTip

from numadeck.protocol.figures import plain_number, round_limit
from numadeck.protocol.reports import Topology
from numadeck.protocol.trace_report import PART_NAMES, TraceReport
from numadeck_gui.node_colours import node_colour
from numadeck_gui.shell import theme
from numadeck_gui.widgets.text import CENTRE, RIGHT, draw_text, tip

_LEFT, _RIGHT, _TOP, _BOTTOM = 122, 16, 33, 24
_TALLEST = 120
_SHORTEST_NS = 2_000
_WAITING, _IDLE = PART_NAMES.index("waiting"), len(PART_NAMES)


@dataclass(frozen=True)
class _Row:
    node: int | None
    name: str
    edges: NDArray[np.int64]  # Of its stretches, in nanoseconds.
    parts: NDArray[np.int64]
    is_odd: NDArray[np.int64]  # Shaded, so that neighbours of one part stay apart.


class Timeline(QFrame):
    def __init__(self) -> None:
        super().__init__()
        self.setObjectName("card")
        self.setAccessibleName("Timeline of one token")
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setMinimumHeight(110)
        self.rows: list[_Row] = []
        self.span_ns = 0.0, 1.0  # What is in view.
        self._report: TraceReport | None = None
        self._topology: Topology | None = None
        self._grip = 0.0

    def show_report(self, report: TraceReport, topology: Topology | None) -> None:
        self._report, self._topology = report, topology
        ends = [(each.start_ns, each.end_ns) for each in report.host]
        kinds = [code for each in report.host for code in (PART_NAMES.index(each.part), _IDLE)][:-1]
        unshaded = np.zeros(len(kinds), int)
        self.rows = [_Row(None, "Scheduler", np.ravel(ends), np.array(kinds), unshaded)]
        codes = np.array([PART_NAMES.index(op.part) for op in report.operations])
        for lane in report.lanes:
            marks = np.array(lane.marks)
            edges = np.maximum.accumulate([report.host[0].end_ns, *marks[:, 1:].ravel()])
            parts = np.column_stack((codes[marks[:, 0]], np.full(len(marks), _WAITING))).ravel()
            node = None if lane.is_device else lane.node
            self.rows.append(_Row(node, lane.name, edges, parts, marks[:, 0].repeat(2) % 2))
        self._look(0, report.host[-1].end_ns)

    def zoom(self, factor: float, about: float = 0.5) -> None:
        start, end = self.span_ns
        length = max((end - start) / factor, _SHORTEST_NS)
        self._look(start + about * (end - start - length), length)

    def wheelEvent(self, event: QWheelEvent) -> None:
        self.zoom(1.5 ** (event.angleDelta().y() / 120), self._across(event.position().x()))

    def mousePressEvent(self, event: QMouseEvent) -> None:
        self._grip = self._across(event.position().x())

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        before, self._grip = self._grip, self._across(event.position().x())
        self._pan(before - self._grip)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.text() in ("+", "=", "-"):
            self.zoom(0.5 if event.text() == "-" else 2)
        elif event.key() in (Qt.Key.Key_Left, Qt.Key.Key_Right):
            self._pan(0.25 if event.key() == Qt.Key.Key_Right else -0.25)
        else:
            super().keyPressEvent(event)

    def event(self, event: QEvent) -> bool:
        if not isinstance(event, QHelpEvent):
            return super().event(event)
        QToolTip.showText(event.globalPos(), tip(self.describe(event.x(), event.y())), self)
        return True

    def describe(self, x: float, y: float) -> str:
        at = int((y - _TOP) // self._rise())
        if (report := self._report) is None or not 0 <= at < len(self.rows):
            return ""
        start, end = self.span_ns
        time = start + self._across(x) * (end - start)
        stretches = report.stretches(report.lanes[at - 1]) if at else report.host
        for name, _, began, ended in stretches:
            if began <= time < ended:
                return f"{self.rows[at].name}: {name}, {plain_number((ended - began) / 1e3)} µs"
        return ""

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        if not self.rows:
            return
        rise, width = self._rise(), self._width()
        with QPainter(self) as painter:
            heading = QRectF(13, 9, self.width() - 26, 18)
            draw_text(
                painter, heading, "Timeline", "strong", "accent" if self.hasFocus() else "text"
            )
            hint = "The median token. Scroll or press + and − to zoom; drag to move"
            draw_text(painter, heading, hint, align=RIGHT)
            for at, row in enumerate(self.rows):
                box = QRectF(_LEFT, _TOP + at * rise, width, rise - min(4, rise // 5))
                painter.drawImage(box, self._picture(row, round(width * self.devicePixelRatio())))
                if rise >= 14 or at == 0:
                    label = QRectF(62, box.center().y() - 8, _LEFT - 68, 16)
                    label.setLeft(62 if row.name.startswith("CPU") else 8)
                    draw_text(painter, label, row.name, align=RIGHT)
            self._draw_nodes(painter, rise)
            self._draw_axis(painter, _TOP + len(self.rows) * rise)

    def _width(self) -> int:
        return max(self.width() - _LEFT - _RIGHT, 1)

    def _rise(self) -> float:
        return min((self.height() - _TOP - _BOTTOM) / max(len(self.rows), 1), _TALLEST)

    def _across(self, x: float) -> float:
        return (x - _LEFT) / self._width()

    def _pan(self, share: float) -> None:
        start, end = self.span_ns
        self._look(start + share * (end - start), end - start)

    def _look(self, start: float, length: float) -> None:
        whole = self._report.host[-1].end_ns if self._report else 1
        length = min(length, whole)
        start = min(max(start, 0), whole - length)
        self.span_ns = start, start + length
        self.update()

    def _picture(self, row: _Row, pixels: int) -> QImage:
        """Each pixel mixes the colours of its time, so that short waits do not vanish."""
        colours = theme.current()
        shades = [*map(colours.part, PART_NAMES), theme.blend(colours.tone("muted"), 0.08)]
        palette = np.array([(each.red(), each.green(), each.blue()) for each in shades], float)
        tints = palette[row.parts] * (1 - 0.14 * row.is_odd * (row.parts != _WAITING))[:, None]
        sums = np.cumsum((tints - palette[_IDLE]) * np.diff(row.edges)[:, None], 0)
        times = np.linspace(*self.span_ns, pixels + 1)
        areas = np.column_stack([np.interp(times, row.edges, [0, *each]) for each in sums.T])
        mixed = palette[_IDLE] + np.diff(areas, axis=0) / (times[1] - times[0])
        data = mixed.clip(0, 255).astype(np.uint8).tobytes()
        return QImage(data, pixels, 1, 3 * pixels, QImage.Format.Format_RGB888).copy()

    def _draw_nodes(self, painter: QPainter, rise: float) -> None:
        top = _TOP + rise
        for node, rows in groupby(self.rows[1:], lambda row: row.node):
            own = list(rows)
            height = len(own) * rise
            if own[0].name.startswith("CPU") and node is not None:
                painter.fillRect(QRectF(13, top, 3, height - 3), node_colour(self._topology, node))
                draw_text(painter, QRectF(21, top, 56, height - 3), f"Node {node}", colour="text")
            top += height

    def _draw_axis(self, painter: QPainter, y: float) -> None:
        start, end = self.span_ns
        step = round_limit((end - start) / 2) / 4
        for tick in np.arange(np.ceil(start / step), end / step) * step:
            x = _LEFT + (tick - start) / (end - start) * self._width()
            if x < self.width() - 34:
                draw_text(painter, QRectF(x - 40, y, 80, 16), f"{tick / 1e6:g} ms", align=CENTRE)
