"""The box that a prompt is typed into."""

from collections.abc import Callable

from PySide6.QtCore import QMimeData, Qt, Signal
from PySide6.QtGui import QFontMetrics, QKeyEvent
from PySide6.QtWidgets import QPlainTextEdit

from numadeck_gui.shell import theme

_MOST_LINES = 6


class Composer(QPlainTextEdit):
    """Enter submits and Shift+Enter breaks the line. It grows with its text."""

    submitted = Signal()

    def __init__(self, name: str) -> None:
        super().__init__()
        # Given what is pasted or dropped, it says whether it has taken that elsewhere.
        self.divert: Callable[[QMimeData], bool] = lambda _: False
        self.setAccessibleName(name)
        self.setFont(theme.font("reading"))
        self.setTabChangesFocus(True)
        self.document().documentLayout().documentSizeChanged.connect(self._fit_text)
        self._fit_text()

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() not in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            super().keyPressEvent(event)
        elif event.modifiers() & Qt.KeyboardModifier.ShiftModifier:
            self.insertPlainText("\n")
        else:
            self.submitted.emit()

    def canInsertFromMimeData(self, source: QMimeData) -> bool:
        return source.hasUrls() or super().canInsertFromMimeData(source)

    def insertFromMimeData(self, source: QMimeData) -> None:
        if not self.divert(source):
            super().insertFromMimeData(source)

    def _fit_text(self) -> None:
        lines = min(max(round(self.document().size().height()), 1), _MOST_LINES)
        self.setFixedHeight(lines * (QFontMetrics(self.font()).lineSpacing() + 1) + 20)
