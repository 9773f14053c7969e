"""Which experts fire, layer by layer, over how often each has."""

import numpy as np
from PySide6.QtCore import QEvent, QRectF
from PySide6.QtGui import QColor, QHelpEvent, QImage, QPainter, QPaintEvent
from PySide6.QtWidgets import QToolTip, QWidget

from numadeck.protocol.activity import ExpertUse
from numadeck_gui.link.watch import ActivityWatch
from numadeck_gui.shell import theme
from numadeck_gui.widgets.text import RIGHT, draw_text, tip

_TOP, _BOTTOM = 22, 18


class ExpertMap(QWidget):
    """Layers across and experts down."""

    def __init__(self, watch: ActivityWatch) -> None:
        super().__init__()
        self._watch = watch
        self.zoom = 1.0
        self.setMinimumSize(240, 150)
        self.setAccessibleName("Experts by layer")
        watch.changed.connect(self.update)

    def event(self, event: QEvent) -> bool:
        if not isinstance(event, QHelpEvent) or (use := self._watch.experts) is None:
            return super().event(event)
        box, counts, text = self._box(), use.counts, ""
        at = int((event.x() / self.zoom - box.left()) / box.width() * counts.shape[0])
        expert = int((event.y() / self.zoom - box.top()) / box.height() * counts.shape[1])
        if 0 <= at < counts.shape[0] and 0 <= expert < counts.shape[1]:
            text = f"Layer {use.layers[at]}, expert {expert}: chosen {counts[at, expert]:,} times"
        QToolTip.showText(event.globalPos(), tip(text), self)
        return True

    def paintEvent(self, event: QPaintEvent) -> None:
        use, box, colours = self._watch.experts, self._box(), theme.current()
        with QPainter(self) as painter:
            painter.scale(self.zoom, self.zoom)
            heading = QRectF(0, 0, box.width(), 18)
            draw_text(painter, heading, "Experts", "strong", "text")
            if use is None:
                painter.fillRect(box, QColor(colours.raised))
                return
            draw_text(painter, heading.adjusted(56, 0, 0, 0), _concentration(use), align=RIGHT)
            painter.drawImage(box, self._popularity(use))
            layers, experts = use.counts.shape
            across, down = box.width() / layers, box.height() / experts
            inset = min(across, down) / 4 if min(across, down) > 4 else 0
            for at, expert in np.argwhere(use.latest).tolist() if self._watch.latest else ():
                cell = QRectF(
                    box.left() + at * across, box.top() + expert * down, across, max(down, 1)
                )
                painter.fillRect(cell.adjusted(inset, inset, -inset, -inset), colours.tone("text"))
            footer = QRectF(0, box.bottom() + 2, box.width(), 16)
            draw_text(painter, footer, f"Layers {use.layers[0]} → {use.layers[-1]}")
            draw_text(painter, footer, "■ firing now · stronger colour: chosen more", align=RIGHT)

    def _box(self) -> QRectF:
        return QRectF(0, _TOP, self.width() / self.zoom, self.height() / self.zoom - _TOP - _BOTTOM)

    def _popularity(self, use: ExpertUse) -> QImage:
        shares = use.counts / np.maximum(use.counts.max(1, keepdims=True), 1)
        levels = np.ascontiguousarray((63 * shares.T).astype(np.uint8))
        height, width = levels.shape
        image = QImage(levels.tobytes(), width, height, width, QImage.Format.Format_Indexed8).copy()
        colour = theme.current().part("experts")
        image.setColorTable([theme.blend(colour, 0.05 + at / 80).rgb() for at in range(64)])
        return image


def _concentration(use: ExpertUse) -> str:
    ranked = np.sort(use.counts, 1)[:, ::-1]
    quarter = -(-ranked.shape[1] // 4)
    share = ranked[:, :quarter].sum() / max(ranked.sum(), 1)
    return f"The top {quarter} of {ranked.shape[1]} get {share:.0%} of the tokens"
