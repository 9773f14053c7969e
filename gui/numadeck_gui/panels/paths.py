"""Paths on the engine's machine, which a file dialog can show only when it is this one."""

from collections.abc import Callable

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFileDialog, QLineEdit, QWidget

from numadeck_gui.link.session import Session
from numadeck_gui.widgets.controls import Button
from numadeck_gui.widgets.dialog import Dialog, ask_for_path
from numadeck_gui.widgets.layout import STRETCH, column


def ask_engine_path(
    parent: QWidget,
    session: Session,
    title: str,
    mode: QFileDialog.FileMode,
    then: Callable[[str], object],
    suggestion: str = "",
) -> None:
    if remote := session.state.remote:
        RemotePathDialog(parent, title, remote.label, then, suggestion).open()
    else:
        ask_for_path(parent, title, mode, then, suggestion)


class RemotePathDialog(Dialog):
    def __init__(
        self, parent: QWidget, title: str, host: str, then: Callable[[str], object], suggestion: str
    ) -> None:
        super().__init__(parent, title, f"Type its path on {host}.")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self._then = then
        self.path = QLineEdit(suggestion, placeholderText="~/models")
        self.path.setAccessibleName(f"Path on {host}")
        self.path.returnPressed.connect(self._use)
        self.arrange(column(self.path), STRETCH, Button("Use", self._use, kind="primary"))
        self.resize(520, 0)

    def _use(self) -> None:
        if path := self.path.text().strip():
            self._then(path)
            self.accept()
