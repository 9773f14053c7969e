"""Read-only text that is as tall as it needs to be, for a page that scrolls as a whole."""

import math

from PySide6.QtCore import QEvent, QSizeF, Qt, QUrl
from PySide6.QtGui import (
    QDesktopServices,
    QHelpEvent,
    QTextCharFormat,
    QTextCursor,
    QTextOption,
    QWheelEvent,
)
from PySide6.QtWidgets import QSizePolicy, QTextBrowser, QToolTip

from numadeck_gui.shell import theme
from numadeck_gui.shell.theme import TextStyle, Tone
from numadeck_gui.widgets.text import tip


def look(style: TextStyle = "reading", tone: Tone = "text") -> QTextCharFormat:
    characters = QTextCharFormat()
    characters.setFont(theme.font(style))
    characters.setForeground(theme.current().tone(tone))
    return characters


def in_one_block(text: str) -> str:
    """Its lines, as lines of a single paragraph."""
    return text.replace("\r\n", "\n").translate(dict.fromkeys(map(ord, "\n\r\u2029"), "\u2028"))


class TextBox(QTextBrowser):
    """Text goes in through a cursor, so nothing in it is read as markup or fetched."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.setObjectName("flowing")
        self.setAccessibleName(name)
        self.setOpenLinks(False)
        self.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        self.setTextInteractionFlags(
            Qt.TextInteractionFlag.TextBrowserInteraction
            | Qt.TextInteractionFlag.TextSelectableByKeyboard
        )
        self.setWordWrapMode(QTextOption.WrapMode.WrapAtWordBoundaryOrAnywhere)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self.setFixedHeight(0)
        self.document().setDocumentMargin(0)
        self.document().setUndoRedoEnabled(False)
        self.document().documentLayout().documentSizeChanged.connect(self._fit)
        self.anchorClicked.connect(self._open)

    def end(self) -> QTextCursor:
        cursor = QTextCursor(self.document())
        cursor.movePosition(QTextCursor.MoveOperation.End)
        return cursor

    def cut_from(self, position: int) -> None:
        cursor = self.end()
        cursor.setPosition(position, QTextCursor.MoveMode.KeepAnchor)
        cursor.removeSelectedText()

    def explain(self, event: QHelpEvent) -> str:
        """The tool tip for a place in the text."""
        return self.anchorAt(event.pos())

    def viewportEvent(self, event: QEvent) -> bool:
        if isinstance(event, QHelpEvent):
            QToolTip.showText(event.globalPos(), tip(self.explain(event)), self)
            return True
        return super().viewportEvent(event)

    def wheelEvent(self, event: QWheelEvent) -> None:
        event.ignore()

    def _fit(self, size: QSizeF) -> None:
        if (height := math.ceil(size.height())) != self.maximumHeight():
            self.setFixedHeight(height)

    def _open(self, address: QUrl) -> None:
        if address.scheme() in ("http", "https"):
            QDesktopServices.openUrl(address)
