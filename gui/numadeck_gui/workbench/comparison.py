"""Runs side by side: their speeds as bars, and the settings that differ."""

from collections.abc import Sequence

from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QPainter, QPaintEvent
from PySide6.QtWidgets import QFrame, QHeaderView, QWidget

from numadeck.protocol.figures import plain_number, with_error
from numadeck.protocol.quality_report import Estimate
from numadeck.protocol.runs import Run
from numadeck.records import comparing
from numadeck_gui.shell import theme
from numadeck_gui.widgets.layout import row
from numadeck_gui.widgets.table import Table
from numadeck_gui.widgets.text import CENTRE, RIGHT, draw_text
from numadeck_gui.workbench.overlay_chart import MOST_RUNS

_RATES = {"decode_tps": "Decode", "prefill_tps": "Prefill"}
_PAD, _FIGURE = 13, 74
_LETTERS = "ABCDEF"


class RunBars(QFrame):
    """It names its runs itself, so that an exported picture stands alone."""

    def __init__(self) -> None:
        super().__init__()
        self.setObjectName("card")
        self.setAccessibleName("Speeds of the selected runs")
        self.setMinimumSize(320, 150)
        self.names: list[str] = []
        self.rates: dict[str, list[Estimate | None]] = {}

    def show_runs(self, runs: Sequence[Run]) -> None:
        pairs = zip(_LETTERS, comparing.labels(runs), strict=False)
        self.names = [f"{letter}  {label}" for letter, label in pairs]
        self.rates = {key: [comparing.rate_of(run, key) for run in runs] for key in _RATES}
        self.setAccessibleDescription(", ".join(self.names))
        self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        with QPainter(self) as painter:
            if not self.names:
                hint = "Select runs below. Hold Ctrl or Shift for several."
                draw_text(painter, QRectF(self.rect()), hint, "body", align=CENTRE)
                return
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            rise = min((self.height() - 56) / len(self.names), 66)
            width = (self.width() - 2 * _PAD) / len(_RATES)
            for at, name in enumerate(self.names):
                label = QRectF(_PAD, 32 + at * rise, self.width() - 2 * _PAD, 16)
                draw_text(painter, label, name, colour="text")
            for place, (key, title) in enumerate(_RATES.items()):
                left = _PAD + place * width
                draw_text(painter, QRectF(left, 9, width, 18), f"{title}, tok/s", "strong", "text")
                most = max((e.value + e.error for e in self.rates[key] if e), default=1)
                for at, own in enumerate(self.rates[key]):
                    box = QRectF(
                        left, 51 + at * rise, width - _FIGURE - 8, max(min(rise - 22, 28), 4)
                    )
                    self._draw_bar(painter, box, own, most, at)
            note = QRectF(_PAD, self.height() - 23, self.width() - 2 * _PAD, 16)
            draw_text(painter, note, "± is one standard error", align=RIGHT)

    def _draw_bar(
        self, painter: QPainter, box: QRectF, own: Estimate | None, most: float, at: int
    ) -> None:
        middle, scale, ink = box.center().y(), box.width() / most, theme.current().tone("text")
        if own is None:
            draw_text(painter, QRectF(box.left(), middle - 8, box.width(), 16), "not measured")
            return
        painter.setPen(Qt.PenStyle.NoPen)
        painter.setBrush(theme.current().series(at))
        painter.drawRoundedRect(
            QRectF(box.left(), box.top(), own.value * scale, box.height()), 3, 3
        )
        low, high = (box.left() + max(own.value + side * own.error, 0) * scale for side in (-1, 1))
        if own.error:
            painter.fillRect(QRectF(low, middle - 0.75, high - low, 1.5), ink)
            for x in (low, high):
                painter.fillRect(QRectF(x - 0.75, middle - 4, 1.5, 8), ink)
        figure = with_error(own) if own.error else plain_number(own.value)
        draw_text(painter, QRectF(high + 6, middle - 8, _FIGURE, 16), figure, colour="text")


class Comparison(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.bars, self.differences = RunBars(), Table("Settings that differ")
        self.setLayout(row((self.bars, 5), (self.differences, 4)))

    def show_runs(self, runs: Sequence[Run]) -> None:
        runs = runs[:MOST_RUNS]
        self.bars.show_runs(runs)
        differing = comparing.differences(runs)
        rows = [(name.replace("_", " "), *values) for name, values in differing.items()]
        headers = "What differs" if rows else "Nothing differs", *_LETTERS[: len(runs) * bool(rows)]
        self.differences.show_rows(headers, rows)
        self.differences.horizontalHeader().setSectionResizeMode(QHeaderView.ResizeMode.Stretch)
        self.differences.setVisible(len(runs) > 1)
