"""The dashboard's figures in one line, for when the chat has its room."""

from collections.abc import Sequence

from PySide6.QtCore import QRectF
from PySide6.QtGui import QPainter, QPaintEvent
from PySide6.QtWidgets import QFrame

from numadeck_gui.charts.tiles import Tile
from numadeck_gui.widgets.text import draw_text, text_width


class Strip(QFrame):
    def __init__(self, tiles: Sequence[Tile]) -> None:
        super().__init__()
        self._tiles = tiles
        self.setObjectName("card")
        self.setAccessibleName("Figures")
        self.setFixedHeight(30)
        self.hide()

    def refresh(self) -> None:
        text = ", ".join(f"{tile.accessibleName()} {tile.figure or '–'}" for tile in self._tiles)
        if text != self.accessibleDescription():
            self.setAccessibleDescription(text)
            self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        shares = [4, 4, 4, 4, 6]  # The last figure is the longest.
        left, unit = 14.0, (self.width() - 28) / sum(shares)
        with QPainter(self) as painter:
            for tile, share in zip(self._tiles, shares, strict=True):
                box, caption = QRectF(left, 0, unit * share, self.height()), tile.accessibleName()
                draw_text(painter, box, caption)
                box.setLeft(left + text_width(caption, "small") + 6)
                draw_text(painter, box, tile.figure or "–", "strong", tile.tone)
                left += unit * share
