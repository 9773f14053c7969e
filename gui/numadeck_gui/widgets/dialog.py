"""The frame that every dialog shares."""

from collections.abc import Callable

from PySide6.QtCore import Qt, SignalInstance
from PySide6.QtWidgets import QDialog, QFileDialog, QHeaderView, QLayout, QTreeView, QWidget

from numadeck_gui.widgets.controls import Button
from numadeck_gui.widgets.layout import STRETCH, Item, column, row
from numadeck_gui.widgets.text import Label, Line


class Dialog(QDialog):
    """A title, a line under it, a body and buttons. Its changes apply at once."""

    def __init__(self, parent: QWidget, title: str, subtitle: str = "") -> None:
        super().__init__(parent)
        self.setWindowTitle(title)
        self.subtitle = Line(subtitle, "body")
        self.resize(860, 580)

    def arrange(self, body: QLayout, *buttons: Item) -> None:
        heading = column(Label(self.windowTitle(), "title"), self.subtitle, spacing=3)
        footer = row(*(buttons or (STRETCH,)), Button("Close", self.reject))
        self.setLayout(column(heading, (body, 1), footer, spacing=12, margins=(18, 16, 18, 14)))

    def refresh(self) -> None:
        """Show the current state. It is called only while the dialog can be seen."""

    def follow(self, signal: SignalInstance) -> None:
        signal.connect(self._refresh_if_visible)

    def _refresh_if_visible(self) -> None:
        if self.isVisible():
            self.refresh()

    def present(self) -> None:
        self.refresh()
        self.show()
        self.raise_()
        self.activateWindow()


def ask_for_path(
    parent: QWidget,
    title: str,
    mode: QFileDialog.FileMode,
    then: Callable[[str], object],
    suggestion: str = "",
) -> None:
    """Ask without a nested event loop. `AnyFile` asks where to save."""
    dialog = QFileDialog(parent, title)
    dialog.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
    dialog.setFileMode(mode)
    dialog.resize(860, 540)
    if mode == QFileDialog.FileMode.AnyFile:
        dialog.setAcceptMode(QFileDialog.AcceptMode.AcceptSave)
        dialog.selectFile(suggestion)
    for tree in dialog.findChildren(QTreeView):  # Only Qt's own dialog has one.
        tree.header().setSectionResizeMode(QHeaderView.ResizeMode.ResizeToContents)
    dialog.filesSelected.connect(lambda paths: [then(path) for path in paths])
    dialog.open()
