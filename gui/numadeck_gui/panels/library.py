"""The models already on the engine's machine."""

from collections.abc import Callable
from functools import partial

from PySide6.QtCore import QEvent, QObject, Qt
from PySide6.QtGui import QKeyEvent
from PySide6.QtWidgets import QApplication, QFileDialog, QLineEdit, QStackedLayout, QWidget

from numadeck.protocol.commands import ListLibrary
from numadeck.protocol.events import Failed, LibraryListed
from numadeck.protocol.shapes import PREFIX, bundled_shapes
from numadeck.units import format_bytes
from numadeck_gui.formatting import counted, short_name
from numadeck_gui.link.session import Session
from numadeck_gui.model.state import machine_name
from numadeck_gui.panels.paths import ask_engine_path
from numadeck_gui.widgets.controls import Button, set_available
from numadeck_gui.widgets.dialog import Dialog
from numadeck_gui.widgets.layout import STRETCH, EmptyState, clear, column, frame, row
from numadeck_gui.widgets.table import Figure, Row, Table
from numadeck_gui.widgets.text import Line

_HEADERS = ("Model", "Architecture", "Format", "Size", "Found in")


class LibraryDialog(Dialog):
    def __init__(self, parent: QWidget, session: Session) -> None:
        super().__init__(parent, "Library")
        self._session = session
        self._shapes = bundled_shapes()
        self._models: list[str] = []
        self._scan_number = 0
        self._then: Callable[[str], None] | None = None
        self.search = QLineEdit(placeholderText="Search, or type a hub id or a path")
        self.search.setAccessibleName("Search the library")
        self.search.installEventFilter(self)
        self.search.textChanged.connect(self._filter)
        self.search.returnPressed.connect(self._use)
        self.table = Table("Models")
        self.table.activated.connect(self._use)
        self._empty = EmptyState()
        self._pages = QStackedLayout()
        self._pages.addWidget(self._empty)
        self._pages.addWidget(self.table)
        self._folders = column(spacing=0)
        add = Button("Add a folder…", self._ask_for_folder, icon="folder")
        self.use = Button("Use", self._use, kind="primary")
        config = Button("Try a config.json with random weights…", self._ask_for_config)
        body = column(self.search, (self._pages, 1), self._folders)
        self.arrange(body, add, config, STRETCH, self.use)
        self.resize(1000, 580)
        session.moved.connect(self._leave_machine)

    def ask(self, purpose: str, then: Callable[[str], None]) -> None:
        self._then = then
        self.setWindowTitle(purpose)
        self.search.clear()
        self.search.setFocus()
        self._scan()
        self.present()

    def add_folder(self, folder: str) -> None:
        preferences = self._session.preferences.of(self._session.state.remote)
        if folder.encode(errors="ignore").decode() != folder:
            self.subtitle.show_text(f"{folder!a} is not a UTF-8 name. Rename the folder.", "bad")
            return
        preferences.model_folders = tuple(dict.fromkeys((*preferences.model_folders, folder)))
        self._session.preferences_changed.emit()
        self._scan()

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if isinstance(event, QKeyEvent) and event.key() in (Qt.Key.Key_Up, Qt.Key.Key_Down):
            return QApplication.sendEvent(self.table, event)
        return False

    def _leave_machine(self) -> None:
        self._show(LibraryListed((), id=self._scan_number))
        self.reject()

    def _ask_for_folder(self) -> None:
        mode = QFileDialog.FileMode.Directory
        ask_engine_path(self, self._session, "Add a folder of models", mode, self.add_folder)

    def _ask_for_config(self) -> None:
        mode, title = QFileDialog.FileMode.ExistingFile, "Open a config.json"
        ask_engine_path(self, self._session, title, mode, lambda path: self._choose(PREFIX + path))

    def _forget_folder(self, folder: str) -> None:
        preferences = self._session.preferences.of(self._session.state.remote)
        preferences.model_folders = tuple(f for f in preferences.model_folders if f != folder)
        self._session.preferences_changed.emit()
        self._scan()

    def _scan(self) -> None:
        folders = self._session.preferences.of(self._session.state.remote).model_folders
        clear(self._folders)
        for folder in folders:
            forget = Button("Forget", partial(self._forget_folder, folder), kind="link")
            self._folders.addWidget(frame(row((Line(folder), 1), forget)))
        self.subtitle.show_text("Searching the hub cache and your folders…", "muted")
        command = ListLibrary(folders)
        self._scan_number = self._session.send(command, self._show, on_failure=self._show_failure)

    def _show(self, event: LibraryListed) -> None:
        if event.id != self._scan_number:
            return  # Scans run side by side, so an older one can answer last.
        self._models = [each.model for each in event.entries] + [s.model for s in self._shapes]
        where = machine_name(self._session.state.remote)
        shapes = f"{counted(len(self._shapes), 'shape')} to time without a download"
        found = counted(len(event.entries), "model")
        self.subtitle.show_text(f"{found} on {where}, and {shapes}", "muted")
        rows: list[Row] = [
            (
                entry.name,
                entry.architecture + (f" for {short_name(entry.base)}" if entry.base else ""),
                entry.file_format
                + ("" if entry.complete else ", incomplete")
                + (", not supported" if entry.problem else ""),
                Figure(entry.size_bytes, format_bytes(entry.size_bytes)),
                "hub cache" if entry.source == "hub" else entry.source,
            )
            for entry in event.entries
        ]
        rows += [
            (short_name(shape.model), shape.description, "any", Figure(0, "–"), "built in")
            for shape in self._shapes
        ]
        self.table.show_rows(_HEADERS, rows)
        self._filter()

    def _show_failure(self, failure: Failed) -> None:
        if failure.id == self._scan_number:
            self.subtitle.show_text(f"{failure.cause} {failure.remedy}", "bad")

    def _filter(self) -> None:
        text = self.search.text().strip()
        self.table.search(text)
        has_rows = self.table.selected() is not None
        self._pages.setCurrentIndex(int(has_rows))
        if text:
            self._empty.show_text("No model matches", "Press Enter to use it as a hub id or path.")
        else:
            self._empty.show_text("No models yet", "Type a hub id, or add a folder of models.")
        set_available(self.use, "" if has_rows or text else "Nothing is selected.")

    def _use(self) -> None:
        at = self.table.selected()
        self._choose(self.search.text().strip() if at is None else self._models[at])

    def _choose(self, model: str) -> None:
        if model and self._then:
            self._then(model)
            self.accept()
