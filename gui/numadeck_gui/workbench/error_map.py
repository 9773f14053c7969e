"""Where the error comes from: by layer and by role."""

from typing import get_args

from PySide6.QtCore import QEvent, QRectF, Qt
from PySide6.QtGui import QHelpEvent, QPainter, QPaintEvent
from PySide6.QtWidgets import QFrame, QToolTip

from numadeck.protocol.quality_report import QualityReport, WeightError
from numadeck.settings import Role
from numadeck_gui.shell import theme
from numadeck_gui.widgets.text import CENTRE, RIGHT, draw_text, tip

_LEFT, _RIGHT, _TOP, _GAP, _BOTTOM = 78, 56, 34, 40, 26


class ErrorMap(QFrame):
    """Bars for the hidden state's drift, over a map of what each matrix adds."""

    def __init__(self) -> None:
        super().__init__()
        self.setObjectName("card")
        self.setAccessibleName("Error by layer and role")
        self.setMinimumSize(260, 240)
        self.drift: tuple[float, ...] = ()
        self.roles: dict[str, float] = {}
        self._cells: dict[tuple[str, int | None], WeightError] = {}

    def show_report(self, report: QualityReport) -> None:
        self.drift = report.layer_errors
        means = report.role_errors
        self.roles = {role: means[role] for role in get_args(Role) if role in means}
        # Where a layer has several matrices in one role, its cell shows the worst.
        rising = sorted(report.weight_errors, key=lambda weight: weight.error)
        self._cells = {(weight.role, weight.layer): weight for weight in rising}
        self.setAccessibleDescription(", ".join(f"{r} {e:.1%}" for r, e in self.roles.items()))
        self.update()

    def event(self, event: QEvent) -> bool:
        if isinstance(event, QHelpEvent):
            boxes = [
                (self._cell(*key), f"{weight.name} as {weight.format}: {weight.error:.2%}")
                for key, weight in self._cells.items()
            ]
            boxes += [
                (self._column(layer), f"After layer {layer}: {error:.2%}")
                for layer, error in enumerate(self.drift)
            ]
            text = next((text for box, text in boxes if box.contains(event.pos())), "")
            QToolTip.showText(event.globalPos(), tip(text), self)
            return True
        return super().event(event)

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        if self.drift:
            with QPainter(self) as painter:
                painter.setRenderHint(QPainter.RenderHint.Antialiasing)
                self._draw_drift(painter)
                self._draw_roles(painter)

    def _column(self, layer: int) -> QRectF:
        pitch = (self.width() - _LEFT - _RIGHT) / len(self.drift)
        height = 0.32 * (self.height() - _TOP - _GAP - _BOTTOM)
        return QRectF(_LEFT + layer * pitch, _TOP, pitch - (1.5 if pitch > 5 else 0), height)

    def _cell(self, role: str, layer: int | None) -> QRectF:
        """A matrix outside the layers, such as the head, spans them all."""
        box = self._column(layer or 0)
        if layer is None:
            box.setRight(self._column(len(self.drift) - 1).right())
        top = box.bottom() + _GAP
        rise = min((self.height() - _BOTTOM - top) / len(self.roles), 36)
        return QRectF(box.left(), top + list(self.roles).index(role) * rise, box.width(), rise - 2)

    def _heading(self, painter: QPainter, y: float, title: str, note: str) -> None:
        box = QRectF(13, y, self.width() - 26, 18)
        draw_text(painter, box, title, "strong", "text")
        draw_text(painter, box.adjusted(96, 0, 0, 0), note, align=RIGHT)

    def _draw_drift(self, painter: QPainter) -> None:
        self._heading(painter, 9, "Error by layer", "Drift of the hidden state")
        most, first = max(self.drift), self._column(0)
        draw_text(painter, QRectF(13, first.top(), _LEFT - 21, 14), f"{most:.1%}", align=RIGHT)
        draw_text(painter, QRectF(13, first.bottom() - 14, _LEFT - 21, 14), "0", align=RIGHT)
        painter.setPen(Qt.PenStyle.NoPen)
        painter.setBrush(theme.blend(theme.current().tone("accent"), 0.8))
        for layer, error in enumerate(self.drift):
            box = self._column(layer)
            box.setTop(box.bottom() - max(box.height() * error / (most or 1), 1))
            painter.drawRoundedRect(box, 2, 2)

    def _draw_roles(self, painter: QPainter) -> None:
        if not self.roles:
            return
        most = max(weight.error for weight in self._cells.values())
        note = f"Each matrix's own, up to {most:.1%}, and the mean"
        self._heading(painter, self._column(0).bottom() + _GAP - 26, "Error by role", note)
        painter.setPen(Qt.PenStyle.NoPen)
        for key, weight in self._cells.items():
            share = weight.error / (most or 1)
            painter.setBrush(theme.blend(theme.current().tone("accent"), 0.06 + 0.94 * share**1.5))
            painter.drawRoundedRect(self._cell(*key), 2, 2)
        for role, mean in self.roles.items():
            line = self._cell(role, None)
            draw_text(painter, QRectF(13, line.top(), _LEFT - 15, line.height()), role)
            box = QRectF(line.right(), line.top(), _RIGHT - 12, line.height())
            draw_text(painter, box, f"{mean:.1%}", colour="text", align=RIGHT)
        y = line.bottom() + 3
        draw_text(painter, QRectF(13, y, _LEFT - 15, 16), "Layer")
        for layer in range(0, len(self.drift), -(-len(self.drift) // 6)):
            x = self._column(layer).center().x()
            draw_text(painter, QRectF(x - 15, y, 30, 16), str(layer), align=CENTRE)
