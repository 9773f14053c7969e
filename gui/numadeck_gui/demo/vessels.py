"""A model's bytes running from its files into its nodes."""

from collections.abc import Sequence
from typing import NamedTuple

from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPainterPath, QPaintEvent, QPen
from PySide6.QtWidgets import QWidget

from numadeck.units import format_bytes
from numadeck_gui.shell import theme
from numadeck_gui.widgets.bars import draw_bar
from numadeck_gui.widgets.text import CENTRE, draw_text

_WIDEST = 260


class Vessel(NamedTuple):
    name: str
    colour: QColor
    planned_bytes: float
    filled_bytes: float


class Vessels(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.vessels: Sequence[Vessel] = ()
        self.zoom = 1.0
        self._source = ""
        self.setAccessibleName("The model's nodes")
        self.setMinimumHeight(200)

    def show_levels(self, source: str, vessels: Sequence[Vessel]) -> None:
        self._source, self.vessels = source, vessels
        self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        if not self.vessels:
            return
        width, height = self.width() / self.zoom, self.height() / self.zoom
        whole = max(sum(each.planned_bytes for each in self.vessels), 1)
        done = sum(each.filled_bytes for each in self.vessels) / whole
        source, pitch = QRectF(width * 0.2, 22, width * 0.6, 14), width / len(self.vessels)
        with QPainter(self) as painter:
            painter.scale(self.zoom, self.zoom)
            draw_text(painter, QRectF(0, 0, width, 18), self._source, "body", align=CENTRE)
            draw_bar(painter, source, [(1 - done, theme.current().tone("muted"))], 1)
            for at, vessel in enumerate(self.vessels):
                size, top = min(pitch - 16, _WIDEST), 0.34 * height
                box = QRectF((at + 0.5) * pitch - size / 2, top, size, height - top - 44)
                spout = source.left() + source.width() * (at + 0.5) / len(self.vessels)
                self._draw(painter, vessel, box, QPointF(spout, source.bottom() + 3), done)

    def _draw(
        self, painter: QPainter, vessel: Vessel, box: QRectF, spout: QPointF, done: float
    ) -> None:
        most = max(max(each.planned_bytes for each in self.vessels), 1)
        level = box.bottom() - 0.92 * box.height() * vessel.filled_bytes / most
        glass, liquid = QPainterPath(), QPainterPath()
        glass.addRoundedRect(box, 12, 12)
        liquid.addRect(QRectF(box.left(), level, box.width(), box.height()))
        painter.fillPath(glass, theme.blend(vessel.colour, 0.08))
        stream, middle = QPainterPath(spout), box.center().x()
        bend = (spout.y() + box.top()) / 2
        stream.cubicTo(spout.x(), bend, middle, bend, middle, box.top())
        is_pouring = 0 < done < 1 and vessel.planned_bytes > 0
        if is_pouring:
            stream.lineTo(middle, level)
        look = QPen(theme.blend(vessel.colour, 0.9 if is_pouring else 0.2), 7 if is_pouring else 2)
        if is_pouring:
            look.setCapStyle(Qt.PenCapStyle.RoundCap)
            look.setDashPattern([1.5, 2])
            look.setDashOffset(-150 * done)  # The drops move as the bytes do.
        painter.strokePath(stream, look)
        painter.fillPath(glass.intersected(liquid), vessel.colour)
        painter.strokePath(glass, QPen(theme.blend(vessel.colour, 0.6), 1.5))
        label = QRectF(box.left() - 8, box.bottom() + 5, box.width() + 16, 20)
        draw_text(painter, label, vessel.name, "title", "text", CENTRE)
        amount = f"{format_bytes(vessel.filled_bytes)} of {format_bytes(vessel.planned_bytes)}"
        draw_text(painter, label.translated(0, 19), amount, "body", align=CENTRE)
