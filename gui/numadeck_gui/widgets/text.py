"""Labels and tips that never treat their text as markup."""

import html

from PySide6.QtCore import QEvent, QRectF, QSize, Qt
from PySide6.QtGui import QColor, QFontMetrics, QHelpEvent, QPainter, QPaintEvent
from PySide6.QtWidgets import QLabel, QSizePolicy, QToolTip, QWidget

from numadeck_gui.shell import theme
from numadeck_gui.shell.theme import TextStyle, Tone

LEFT = Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter
RIGHT = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
CENTRE = Qt.AlignmentFlag.AlignCenter


def tip(text: str) -> str:
    """Text for a tool tip, where Qt would otherwise guess whether it is markup."""
    return f"<p style='white-space: pre-wrap'>{html.escape(text)}</p>" if text else ""


def set_style_property(widget: QWidget, name: str, value: str) -> None:
    """Change a property that the style sheet selects on."""
    if widget.property(name) != value:
        widget.setProperty(name, value)
        widget.style().unpolish(widget)
        widget.style().polish(widget)
        widget.update()


def draw_text(
    painter: QPainter,
    box: QRectF,
    text: str,
    style: TextStyle = "small",
    colour: Tone | QColor = "muted",
    align: Qt.AlignmentFlag = LEFT,
) -> None:
    """Paint one line, shortened to fit its box."""
    painter.setFont(theme.font(style))
    painter.setPen(colour if isinstance(colour, QColor) else theme.current().tone(colour))
    shown = painter.fontMetrics().elidedText(text, Qt.TextElideMode.ElideRight, int(box.width()))
    painter.drawText(box, align | Qt.TextFlag.TextSingleLine, shown)


def text_width(text: str, style: TextStyle) -> int:
    return QFontMetrics(theme.font(style)).horizontalAdvance(text) + 2


class Label(QLabel):
    """Plain text. With `wrap` it takes several lines, and can be selected and copied."""

    def __init__(
        self, text: str = "", style: TextStyle = "body", tone: Tone = "text", *, wrap: bool = False
    ) -> None:
        super().__init__()
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setFont(theme.font(style))
        self.setProperty("tone", tone)
        self.setText(text)
        if wrap:
            self.setWordWrap(True)
            self.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
            self.setMinimumWidth(1)  # A long path must not widen the window.

    def set_tone(self, tone: Tone) -> None:
        set_style_property(self, "tone", tone)


class Line(QWidget):
    """One line that takes the room it is given. Changing it never lays the window out again."""

    def __init__(
        self,
        text: str = "",
        style: TextStyle = "small",
        tone: Tone = "muted",
        align: Qt.AlignmentFlag = LEFT,
    ) -> None:
        super().__init__()
        self._text, self._style, self._tone, self._align = text, style, tone, align
        self._detail = ""
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)

    def text(self) -> str:
        return self._text

    def show_text(self, text: str, tone: Tone | None = None, detail: str = "") -> None:
        """The tool tip gives `detail`, or else the whole line."""
        self._detail = detail
        if (text, tone or self._tone) != (self._text, self._tone):
            self._text, self._tone = text, tone or self._tone
            self.setAccessibleName(text)
            self.update()

    def sizeHint(self) -> QSize:
        return QSize(40, QFontMetrics(theme.font(self._style)).height() + 1)

    def event(self, event: QEvent) -> bool:
        if isinstance(event, QHelpEvent):
            QToolTip.showText(event.globalPos(), tip(self._detail or self._text), self)
            return True
        return super().event(event)

    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            box = QRectF(self.rect())
            draw_text(painter, box, self._text, self._style, self._tone, self._align)
