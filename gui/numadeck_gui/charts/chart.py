"""The card, axes and legend that the charts share."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import pyqtgraph as pg
from PySide6.QtCore import QEvent, QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QGuiApplication, QPainter, QPaintEvent, QPen, QShowEvent
from PySide6.QtWidgets import QFrame, QSizePolicy, QWidget

from numadeck_gui.formatting import clock
from numadeck_gui.shell import theme
from numadeck_gui.widgets.layout import column, row, stack
from numadeck_gui.widgets.text import CENTRE, RIGHT, Label, Line, draw_text, text_width

_INTERVALS = 4
_TIME_STEPS = (1, 2, 3, 5, 10, 15, 30, 60, 150)


class Key(NamedTuple):
    text: str
    colour: QColor
    mark: Literal["area", "line", "dashes", "dot"] = "area"


class Legend(QWidget):
    def __init__(self, *, from_left: bool = False) -> None:
        super().__init__()
        self._from_left = from_left
        self.keys: Sequence[Key] = ()
        self.setFixedHeight(16)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)

    def show_keys(self, keys: Sequence[Key]) -> None:
        if keys != self.keys:
            self.keys = keys
            self.setAccessibleName(", ".join(key.text for key in keys))
            self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        widths = [text_width(key.text, "small") + 26 for key in self.keys]
        squeeze = min(1.0, self.width() / max(sum(widths), 1))
        x = 1.0 if self._from_left else max(self.width() - sum(widths), 0) + 10.0
        y = self.height() / 2
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            for key, width in zip(self.keys, widths, strict=True):
                if key.mark in ("line", "dashes"):
                    dashed = key.mark == "dashes"
                    painter.setPen(pen(key.colour, 1 if dashed else 2, dashed=dashed))
                    painter.drawLine(QPointF(x, y), QPointF(x + 10, y))
                else:
                    radius = 4 if key.mark == "dot" else 2
                    painter.setPen(Qt.PenStyle.NoPen)
                    painter.setBrush(key.colour)
                    painter.drawRoundedRect(QRectF(x + 2, y - 4, 8, 8), radius, radius)
                draw_text(painter, QRectF(x + 15, 0, width * squeeze - 20, 2 * y), key.text)
                x += width * squeeze


def pen(colour: QColor | str, width: float = 1, *, dashed: bool = False) -> QPen:
    # A cosmetic pen counts the screen's own pixels, which would halve every line at 200%.
    result = QPen(QColor(colour), width * QGuiApplication.primaryScreen().devicePixelRatio())
    result.setCosmetic(True)
    if dashed:
        result.setDashPattern([4, 4])
    return result


def quarters(limit: float, scale: float = 1, suffix: str = "") -> list[tuple[float, str]]:
    """Ticks up to `limit`, labelled with their value times `scale`."""
    values = [limit * part / _INTERVALS for part in range(_INTERVALS + 1)]
    return [(value, f"{round(value * scale, 4):,g}{suffix}") for value in values]


def time_axis(
    now: float, shortest: int, longest: int
) -> tuple[float, float, list[tuple[float, str]]]:
    """The ends and ticks of an axis that widens in steps up to `longest`, and then scrolls."""
    steps = [step for step in _TIME_STEPS if shortest <= step * _INTERVALS <= longest]
    step = next((step for step in steps if step * _INTERVALS >= now), steps[-1])
    left = max(math.ceil(now / step) - _INTERVALS, 0) * step
    times = range(left, left + step * _INTERVALS + 1, step)
    return times[0], times[-1], [(time, clock(time)) for time in times]


class Chart(QFrame):
    """Subclasses keep their plot items and fill them in `draw`, which runs only while visible.

    Axes move in steps, so most redraws reuse the axes' cached pictures.
    """

    def __init__(self, title: str, empty_text: str, x_caption: str) -> None:
        self._theme: theme.Theme | None = None
        super().__init__()
        self.setObjectName("card")
        self.setAccessibleName(f"{title} chart")
        self.unit = Label(style="small", tone="muted")
        self.legend = Legend()
        self.note = Line(align=RIGHT)
        self.view = pg.PlotWidget(enableMenu=False)
        self.view.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.view.setInteractive(False)
        self.plot = self.view.getPlotItem()
        self.plot.hideButtons()
        self.plot.disableAutoRange()
        self.plot.setMouseEnabled(False, False)
        self.plot.layout.setContentsMargins(0, 8, 14, 0)
        self._grid = self.add(pg.PlotCurveItem(connect="pairs"), depth=-100)
        self._ticks: dict[str, list[tuple[float, str]]] = {}
        self._range: object = None
        self._stale = True

        empty = Label(empty_text, tone="muted", wrap=True)
        empty.setAlignment(CENTRE)
        self._pages = stack(empty, self.view)
        self.x_caption = Label(x_caption, "small", "muted")
        heading = row(Label(title, "strong"), self.unit, (self.legend, 1), spacing=6)
        self.footer = row(self.x_caption, (self.note, 1), spacing=12)
        parts = heading, (self._pages, 1), self.footer
        self.setLayout(column(*parts, spacing=2, margins=(12, 9, 12, 7)))
        self.setMinimumSize(200, 150)
        self._restyle()

    def draw(self) -> bool:
        """Put the current data into the plot items. False means that there is none yet."""
        raise NotImplementedError

    def refresh(self) -> None:
        self._stale = not self.isVisible() or self.window().isMinimized()
        if not self._stale:
            has_data = self.draw()
            self._pages.setCurrentIndex(int(has_data))
            self.x_caption.setVisible(has_data)

    def add(self, item: Any, depth: float = 0) -> Any:
        item.setZValue(depth)
        self.plot.addItem(item, ignoreBounds=True)
        return item

    def set_range(self, left: float, right: float, top: float) -> None:
        if self._range != (left, right, top):
            self._range = (left, right, top)
            self.plot.setRange(xRange=(left, right), yRange=(-0.01 * top, 1.01 * top), padding=0)
            heights = [height for height, _ in quarters(top) for _ in (left, right)]
            self._grid.setData([left, right] * (_INTERVALS + 1), heights)

    def set_ticks(self, side: str, ticks: list[tuple[float, str]]) -> None:
        """Label an axis, or hide it with no ticks."""
        if self._ticks.get(side) != ticks:
            self._ticks[side] = ticks
            self.plot.showAxis(side, bool(ticks))
            axis = self.plot.getAxis(side)
            axis.setTicks([ticks])
            if ticks and side != "bottom":
                axis.setWidth(max(text_width(text, "small") for _, text in ticks) + 8)

    def showEvent(self, event: QShowEvent) -> None:
        super().showEvent(event)
        if self._stale:
            self.refresh()

    def changeEvent(self, event: QEvent) -> None:
        super().changeEvent(event)
        if event.type() == QEvent.Type.StyleChange and self._theme not in (None, theme.current()):
            self._restyle()
            self.refresh()

    def _restyle(self) -> None:
        self._theme = colours = theme.current()
        self.view.setBackground(colours.surface)
        self._grid.setPen(pen(colours.border))
        for side in ("left", "right", "bottom"):
            axis = self.plot.getAxis(side)
            axis.setPen(pg.mkPen(None))
            axis.setTextPen(colours.muted)
            axis.setStyle(tickFont=theme.font("small"), hideOverlappingLabels=False)
            axis.setStyle(tickLength=0, tickAlpha=0)
        self.plot.getAxis("bottom").setStyle(tickTextOffset=5)
        self.plot.getAxis("bottom").setHeight(22)
