"""Small cards that are also buttons: devices, nodes and formats."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from PySide6.QtCore import QPointF, QRectF, QSize, Qt, Signal
from PySide6.QtGui import QColor, QPainter, QPaintEvent, QPen
from PySide6.QtWidgets import QAbstractButton, QGridLayout, QSizePolicy, QWidget

from numadeck_gui.shell import theme
from numadeck_gui.widgets.controls import set_available
from numadeck_gui.widgets.layout import clear, tab_in_reading_order
from numadeck_gui.widgets.text import RIGHT, draw_text, text_width


class Face(NamedTuple):
    """What one chip shows."""

    value: Any
    title: str
    detail: str = ""
    hint: str = ""
    aside: str = ""  # Beside the title, when there is room.
    checked: bool = False
    reason_against: str = ""
    fits: bool | None = None
    colour: QColor | None = None
    span: int = 1


class Chip(QAbstractButton):
    def __init__(self, face: Face) -> None:
        super().__init__()
        self.setAttribute(Qt.WidgetAttribute.WA_Hover)
        self.setCheckable(True)
        self.setCursor(Qt.CursorShape.PointingHandCursor)
        self.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self.show_face(face)

    def show_face(self, face: Face) -> None:
        self.face = face
        self.setChecked(face.checked)
        self.setAccessibleName(f"{face.title} {face.detail}")
        set_available(self, face.reason_against, face.hint)
        self.update()

    def nextCheckState(self) -> None:
        """A click only asks; the next face says what is checked."""

    def sizeHint(self) -> QSize:
        return QSize(70, 39)

    def paintEvent(self, event: QPaintEvent) -> None:
        face, colours = self.face, theme.current()
        own = face.colour or colours.tone("accent")
        border = QColor(colours.strong_border if self.underMouse() else colours.border)
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(colours.text if self.hasFocus() else own if face.checked else border)
            if self.isEnabled():
                painter.setBrush(theme.blend(own, 0.14) if face.checked else QColor(colours.raised))
            painter.drawRoundedRect(QRectF(self.rect()).adjusted(0.5, 0.5, -0.5, -0.5), 7, 7)
            title = QRectF(9, 4, self.width() - 14, 16)
            detail = QRectF(9, 20, self.width() - 12, 15)
            if face.colour:
                painter.setPen(Qt.PenStyle.NoPen)
                painter.setBrush(own)
                painter.drawRoundedRect(QRectF(9, 8, 8, 8), 2, 2)
                title.setLeft(22)
            if not self.isEnabled():
                draw_text(painter, title, face.title, "strong", QColor(colours.faint))
                draw_text(painter, detail, face.detail, colour=QColor(colours.faint))
                return
            draw_text(painter, title, face.title, "strong", "text")
            draw_text(painter, detail, face.detail, colour="bad" if face.fits is False else "muted")
            if (
                text_width(face.title, "strong") + text_width(face.aside, "small")
                < title.width() - 8
            ):
                draw_text(painter, title.adjusted(0, 0, -3, 0), face.aside, align=RIGHT)
            if face.fits is not None:
                self._draw_verdict(painter, face.fits)

    def _draw_verdict(self, painter: QPainter, fits: bool) -> None:
        """A tick or a cross, so that the verdict does not rest on colour."""
        painter.translate(self.width() - 16, 8)
        colour = theme.current().tone("good" if fits else "bad")
        painter.setPen(QPen(colour, 1.5, Qt.PenStyle.SolidLine, Qt.PenCapStyle.RoundCap))
        strokes = ((0, 4, 3, 7), (3, 7, 8, 1)) if fits else ((1, 1, 7, 7), (1, 7, 7, 1))
        for x1, y1, x2, y2 in strokes:
            painter.drawLine(QPointF(x1, y1), QPointF(x2, y2))


class ChipGrid(QWidget):
    chosen = Signal(object)

    def __init__(self) -> None:
        super().__init__()
        self.chips: dict[Any, Chip] = {}
        self._grid = QGridLayout(self)
        self._grid.setContentsMargins(0, 0, 0, 0)
        self._grid.setSpacing(5)

    def show_faces(self, faces: Sequence[Face], columns: int) -> None:
        if list(self.chips) != [face.value for face in faces]:
            self._rebuild(faces, columns)
        for face in faces:
            if self.chips[face.value].face != face:
                self.chips[face.value].show_face(face)

    def _rebuild(self, faces: Sequence[Face], columns: int) -> None:
        clear(self._grid)
        self.chips = {face.value: Chip(face) for face in faces}
        for column in range(max(columns, self._grid.columnCount())):
            self._grid.setColumnStretch(column, int(column < columns))
        place = 0
        for chip in self.chips.values():
            self._grid.addWidget(chip, *divmod(place, columns), 1, chip.face.span)
            chip.show()  # The layout would wait for the event loop, and Tab would skip it.
            chip.clicked.connect(lambda _=False, value=chip.face.value: self.chosen.emit(value))
            place += chip.face.span
        tab_in_reading_order(self)
