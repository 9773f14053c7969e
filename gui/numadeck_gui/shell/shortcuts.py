"""Binds keys to a window's actions, whatever has the focus."""

from collections.abc import Callable, Mapping

from PySide6.QtCore import QEvent, QObject, Qt
from PySide6.QtGui import QKeyEvent, QKeySequence, QShortcut
from PySide6.QtWidgets import QAbstractSpinBox, QApplication, QLineEdit, QWidget

Actions = Mapping[str, Callable[[], object]]


class Shortcuts(QObject):
    """Those `everywhere` also work in the window's dialogs and in the demo."""

    def __init__(self, window: QWidget, here: Actions, everywhere: Actions) -> None:
        super().__init__(window)
        self._window = window
        self._keys = [QKeySequence(keys) for keys in (*here, *everywhere)]
        for keys, action in {**here, **everywhere}.items():
            shortcut = QShortcut(QKeySequence(keys), window)
            shortcut.activated.connect(action)
            if keys in everywhere:
                shortcut.setContext(Qt.ShortcutContext.ApplicationShortcut)
        application = QApplication.instance()
        assert isinstance(application, QApplication)
        application.focusChanged.connect(self._follow_focus)

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        """On X11, a box would keep Ctrl+E for itself, and erase its text on Ctrl+U."""
        if event.type() != QEvent.Type.ShortcutOverride or not isinstance(event, QKeyEvent):
            return False
        return QKeySequence(event.keyCombination()) in self._keys

    def _follow_focus(self, left: QWidget | None, entered: QWidget | None) -> None:
        if isinstance(entered, QLineEdit | QAbstractSpinBox) and entered.window() is self._window:
            entered.installEventFilter(self)
