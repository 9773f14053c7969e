"""A horizontal bar made of coloured parts."""

from collections.abc import Iterable

from PySide6.QtCore import QRectF
from PySide6.QtGui import QColor, QPainter, QPainterPath

from numadeck_gui.shell import theme


def draw_bar(
    painter: QPainter, box: QRectF, parts: Iterable[tuple[float, QColor]], whole: float
) -> None:
    outline = QPainterPath()
    outline.addRoundedRect(box, 3, 3)
    painter.setRenderHint(QPainter.RenderHint.Antialiasing)
    painter.fillPath(outline, QColor(theme.current().border))
    x = box.left()
    for size, colour in parts:
        width = box.width() * size / max(whole, 1)
        part = QPainterPath()
        part.addRect(QRectF(x, box.top() - 1, width, box.height() + 2))
        painter.fillPath(outline.intersected(part), colour)
        x += width
