"""One token's time divided into its parts, and how fast each part reads."""

from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QPainter, QPaintEvent
from PySide6.QtWidgets import QFrame

from numadeck.protocol.figures import plain_number
from numadeck.protocol.trace_report import Part, TraceReport
from numadeck_gui.charts.chart import pen
from numadeck_gui.shell import theme
from numadeck_gui.widgets.bars import draw_bar
from numadeck_gui.widgets.text import RIGHT, draw_text

_PAD, _BAR_TOP, _ROWS_TOP, _RISE = 13, 34, 88, 21
_NOTES = {
    "waiting": "at barriers, for other workers",
    "sampling": "drawing the token from the logits",
    "host": "scheduling, and turning the token into text",
    "links": "on the way from one machine to the next",
}


class TokenBar(QFrame):
    def __init__(self) -> None:
        super().__init__()
        self.setObjectName("card")
        self.setAccessibleName("The parts of one token")
        self.report: TraceReport | None = None

    def show_report(self, report: TraceReport) -> None:
        self.report = report
        shares = (f"{part.name} {part.seconds / report.token_s:.0%}" for part in report.parts)
        self.setAccessibleDescription(", ".join(shares))
        self.setFixedHeight(_ROWS_TOP + _RISE * len(report.parts) + 8)
        self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        if (report := self.report) is None:
            return
        colours, width = theme.current(), self.width() - 2 * _PAD
        with QPainter(self) as painter:
            heading = QRectF(_PAD, 9, width, 18)
            draw_text(painter, heading, "One token", "strong", "text")
            about = (
                f"The mean of {report.tokens} tokens and of all workers, at depth {report.depth:,}"
            )
            draw_text(painter, heading, about, align=RIGHT)
            parts = [
                (part.seconds / report.token_s, colours.part(part.name)) for part in report.parts
            ]
            draw_bar(painter, QRectF(_PAD, _BAR_TOP, width, 26), parts, 1)
            most = 1.02 * max(report.limit_gbps or 0, *(p.read_gbps or 0 for p in report.parts))
            track = QRectF(290, 0, self.width() - 290 - 150, 8)
            for at, part in enumerate(report.parts):
                track.moveTop(_ROWS_TOP + at * _RISE + 5)
                self._draw_part(painter, report, part, track, most)
            if limit := report.limit_gbps:
                x = track.left() + track.width() * limit / most
                readers = sum(bool(part.read_gbps) for part in report.parts)
                painter.setPen(pen(colours.muted, dashed=True))
                painter.drawLine(round(x), _ROWS_TOP - 3, round(x), _ROWS_TOP + readers * _RISE)
                label = f"Measured limit of memory, {plain_number(limit)} GB/s"
                draw_text(painter, QRectF(x - 260, _ROWS_TOP - 20, 260, 16), label, align=RIGHT)

    def _draw_part(
        self, painter: QPainter, report: TraceReport, part: Part, track: QRectF, most: float
    ) -> None:
        colour, y = theme.current().part(part.name), track.top() - 5
        painter.setPen(Qt.PenStyle.NoPen)
        painter.setBrush(colour)
        painter.drawRoundedRect(QRectF(_PAD, y + 4, 10, 10), 2, 2)
        draw_text(painter, QRectF(_PAD + 17, y, 110, 18), part.name.capitalize(), "body", "text")
        time = f"{plain_number(part.seconds * 1e3)} ms"
        draw_text(painter, QRectF(130, y, 90, 18), time, "body", "text", RIGHT)
        share = f"{part.seconds / report.token_s:.0%}"
        draw_text(painter, QRectF(220, y, 50, 18), share, "body", align=RIGHT)
        if part.read_gbps is None:
            draw_text(painter, QRectF(track.left(), y, 400, 18), _NOTES.get(part.name, ""))
            return
        draw_bar(painter, track, [(part.read_gbps / most, colour)], 1)
        of_limit = f" · {part.read_gbps / report.limit_gbps:.0%}" if report.limit_gbps else ""
        speed = f"{plain_number(part.read_gbps)} GB/s{of_limit}"
        draw_text(painter, QRectF(track.right(), y, 150 - _PAD, 18), speed, "body", "text", RIGHT)
