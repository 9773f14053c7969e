"""Everything that happened, in order."""

import time

from PySide6.QtCore import QEvent
from PySide6.QtGui import QShowEvent, QTextCharFormat, QTextCursor
from PySide6.QtWidgets import QPlainTextEdit, QWidget

from numadeck_gui.link.session import Session
from numadeck_gui.model.state import LogEntry
from numadeck_gui.shell import theme
from numadeck_gui.widgets.controls import copy_button
from numadeck_gui.widgets.layout import STRETCH, column, row


class LogView(QWidget):
    def __init__(self, session: Session) -> None:
        self._newest: LogEntry | None = None
        super().__init__()
        self._log = session.state.log
        self.text = QPlainTextEdit(readOnly=True, tabChangesFocus=True, undoRedoEnabled=False)
        self.text.setObjectName("page")
        self.text.setAccessibleName("Log")
        self.text.setFont(theme.font("code"))
        self.text.setMaximumBlockCount(2 * (self._log.maxlen or 0))
        copy = copy_button(self.text.toPlainText, "Copy the log")
        self.setLayout(column((self.text, 1), row(STRETCH, copy), margins=(8, 8, 10, 10)))
        session.logged.connect(self._catch_up)

    def showEvent(self, event: QShowEvent) -> None:
        self._catch_up()

    def changeEvent(self, event: QEvent) -> None:
        if event.type() == QEvent.Type.StyleChange and self._newest:
            self.text.clear()
            self._newest = None
            self._catch_up()

    def _catch_up(self) -> None:
        if not self.isVisible() or not self._log or self._log[-1] is self._newest:
            return
        entries = list(self._log)
        shown = next((at + 1 for at, each in enumerate(entries) if each is self._newest), 0)
        bar = self.text.verticalScrollBar()
        follows = bar.value() == bar.maximum()
        cursor, look = QTextCursor(self.text.document()), QTextCharFormat()
        cursor.movePosition(QTextCursor.MoveOperation.End)
        cursor.beginEditBlock()
        for entry in entries[shown:]:
            if not cursor.atStart():
                cursor.insertBlock()
            look.setForeground(theme.current().tone("muted"))
            cursor.insertText(time.strftime("%H:%M:%S  ", time.localtime(entry.time)), look)
            look.setForeground(theme.current().tone(entry.tone))
            cursor.insertText(entry.labelled, look)
        cursor.endEditBlock()
        self._newest = entries[-1]
        if follows:
            bar.setValue(bar.maximum())
