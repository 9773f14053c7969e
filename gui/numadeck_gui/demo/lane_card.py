"""One entrant's lane in the demo's race."""

from bisect import bisect_right

from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import (
    QColor,
    QFont,
    QFontMetrics,
    QPainter,
    QPaintEvent,
    QResizeEvent,
)
from PySide6.QtWidgets import QFrame, QSizePolicy, QWidget

from numadeck.protocol.figures import plain_number
from numadeck.protocol.race_report import Lane
from numadeck.units import format_bytes
from numadeck_gui.demo.scene import FlowingText, sized
from numadeck_gui.formatting import duration
from numadeck_gui.shell import theme
from numadeck_gui.widgets.bars import draw_bar
from numadeck_gui.widgets.layout import column
from numadeck_gui.widgets.text import LEFT, RIGHT

_USUAL_TOKENS = 128
_HEAD_HEIGHT = 196
_HEAD_WIDTH = 250  # The least that holds the figures.


class LaneCard(QFrame):
    def __init__(self, name: str, model: str) -> None:
        super().__init__()
        self.setObjectName("card")
        self.setAccessibleName(f"{name} lane")
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)
        self.name, self._model, self.status = name, model, ""
        self._speed: float | None = None
        self.lane: Lane | None = None
        self.slowest: Lane | None = None
        self.is_fastest = False
        self.tokens = 0
        self._shown, self._longest, self._zoom = 0, 1, 1.0
        self._head = QWidget()
        self.text = FlowingText(f"Reply of {name}")
        self.setLayout(column(self._head, (self.text, 1), spacing=0, margins=(12, 0, 12, 12)))

    def set_zoom(self, zoom: float) -> None:
        self._zoom = zoom
        self._head.setFixedHeight(round(_HEAD_HEIGHT * self._head_zoom()))
        self.text.setFont(sized("reading", 18 * zoom))
        self.update()

    def show_status(self, status: str) -> None:
        if status != self.status:
            self.status = status
            self.setAccessibleDescription(status)
            self.update(0, 0, self.width(), self._head.height())

    def show_speed(self, tokens_per_second: float) -> None:
        self._speed = tokens_per_second
        self.update(0, 0, self.width(), self._head.height())

    def stream(self, text: str, tokens: int) -> None:
        self.tokens += tokens
        self._longest = max(self.tokens, _USUAL_TOKENS)
        self.text.extend(text)
        self.show_status(f"Recording: {self.tokens} tokens")

    def keep(self, lane: Lane) -> None:
        self.lane = lane
        self.show_speed(lane.stats.decode_tps)
        self.show_status("Recorded")

    def rewind(self, longest: int) -> None:
        self._shown, self.tokens, self._longest = 0, 0, longest
        self.text.clear()
        self.update()

    def play_to(self, time_s: float) -> bool:
        """Show what had arrived by then. True once that is everything."""
        if self.lane is None:
            return True
        moments = self.lane.moments
        reached = bisect_right(moments, time_s, key=lambda moment: moment.time_s)
        if reached > self._shown:
            self.text.extend("".join(each.text for each in moments[self._shown : reached]))
            if reached == len(moments) and self.lane.stats.finish_reason == "length":
                self.text.extend("…")
            self._shown, self.tokens = reached, moments[reached - 1].tokens
        if is_over := reached == len(moments):
            self.show_status(f"{self.tokens} tokens in {duration(moments[-1].time_s)}")
        else:
            self.show_status(f"{self.tokens} tokens")
        return is_over

    def resizeEvent(self, event: QResizeEvent) -> None:
        self.set_zoom(self._zoom)

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        colours, lane, zoom = theme.current(), self.lane, self._head_zoom()
        own = colours.tone("good" if self.is_fastest else "accent")
        muted, width = colours.tone("muted"), (self.width() - 48) / zoom
        with QPainter(self) as painter:
            painter.translate(24, 0)
            painter.scale(zoom, zoom)

            def write(
                text: str,
                y: float,
                font: QFont,
                colour: QColor,
                align: Qt.AlignmentFlag = LEFT,
                x: float = 0,
            ) -> None:
                painter.setFont(font)
                painter.setPen(colour)
                painter.drawText(QRectF(x, y - 50, width - x, 100), align, text)

            title, room = sized("title", 26), int(width) - 90
            name = QFontMetrics(title).elidedText(self.name, Qt.TextElideMode.ElideRight, room)
            write(name, 32, title, colours.tone("text"))
            write(self._model, 58, sized("body", 13), muted)
            figure = plain_number(self._speed) if self._speed else "–"
            large = sized("figure", 68)
            write(figure, 102, large, own if self._speed else QColor(colours.faint))
            write(self.status, 176, sized("body", 15), muted)
            if self._speed:
                after = QFontMetrics(large).horizontalAdvance(figure) + 10
                write("tok/s", 119, sized("body", 20), muted, x=after)
            if lane:
                write(format_bytes(lane.weight_bytes), 32, sized("body", 20), muted, RIGHT)
                write(self._comparison(lane), 176, sized("strong", 15), own, RIGHT)
            draw_bar(painter, QRectF(0, 146, width, 10), [(self.tokens, own)], self._longest)

    def _head_zoom(self) -> float:
        return max(min(self._zoom, (self.width() - 48) / _HEAD_WIDTH), 0.3)

    def _comparison(self, lane: Lane) -> str:
        base = self.slowest
        if base is None or base is lane or not base.stats.decode_tps:
            return ""
        return f"{lane.stats.decode_tps / base.stats.decode_tps:.1f}× {base.name[:16]}"
