"""The row of large figures."""

from PySide6.QtCore import QRectF, QSize, Qt
from PySide6.QtGui import QFontMetrics, QPainter, QPaintEvent
from PySide6.QtWidgets import QFrame, QSizePolicy

from numadeck_gui.shell import theme
from numadeck_gui.shell.theme import Tone
from numadeck_gui.widgets.text import RIGHT, draw_text, text_width, tip


class Tile(QFrame):
    """One figure with its unit, under a caption."""

    def __init__(self, caption: str, hint: str, tone: Tone = "text") -> None:
        super().__init__()
        self.setObjectName("card")
        self.setToolTip(tip(hint))
        self.setAccessibleName(caption)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self._caption, self.tone = caption, tone
        self.figure, self._note = "", ""

    def show_figure(self, figure: str, note: str = "") -> None:
        """`figure` is a number, then a space and its unit. Empty means not measured yet."""
        if (figure, note) != (self.figure, self._note):
            self.figure, self._note = figure, note
            self.setAccessibleDescription(f"{figure} {note}")
            self.update(self.rect().adjusted(10, 8, -10, -6))

    def sizeHint(self) -> QSize:
        return QSize(140, 66)

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        number, _, unit = self.figure.partition(" ")
        colours, width = theme.current(), self.width() - 26
        with QPainter(self) as painter:
            draw_text(painter, QRectF(13, 8, width, 16), self._caption)
            taken = text_width(self._caption, "small") + 6
            if text_width(self._note, "small") <= width - taken:
                draw_text(painter, QRectF(13, 8, width, 16), self._note, align=RIGHT)
            painter.setFont(theme.font("figure"))
            painter.setPen(colours.tone(self.tone) if number else colours.faint)
            painter.drawText(13, 52, number or "–")
            x = 18 + QFontMetrics(theme.font("figure")).horizontalAdvance(number)
            painter.setFont(theme.font("body"))
            painter.setPen(colours.muted)
            room = self.width() - 10 - x
            unit = painter.fontMetrics().elidedText(unit, Qt.TextElideMode.ElideRight, room)
            painter.drawText(x, 52, unit)
