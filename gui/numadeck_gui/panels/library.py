"""The models on the engine's machine and on the hub, and how each would run there."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace
from PySide6.QtCore import QEvent, QObject, Qt
from PySide6.QtGui import QKeyEvent
from PySide6.QtWidgets import QApplication, QCheckBox, QFileDialog, QLineEdit, QWidget

from numadeck.protocol.commands import ListLibrary, RateModels, SearchHub
from numadeck.protocol.events import Event, Failed, LibraryListed, ModelRated, Result
from numadeck.protocol.rating import Rating, Way
from numadeck.protocol.shapes import PREFIX, bundled_shapes
from numadeck_gui.formatting import counted
from numadeck_gui.link.session import Session
from numadeck_gui.model.state import machine_name
from numadeck_gui.panels.library_rows import HEADERS, Listed, listed_entry, listed_shape
from numadeck_gui.panels.paths import ask_engine_path
from numadeck_gui.timers import single_shot
from numadeck_gui.widgets.controls import Button, Number, set_available
from numadeck_gui.widgets.dialog import Dialog
from numadeck_gui.widgets.layout import STRETCH, EmptyState, clear, column, frame, row, stack
from numadeck_gui.widgets.table import Table
from numadeck_gui.widgets.text import Label, Line, tip

_REDRAW_MS = 200


class LibraryDialog(Dialog):
    def __init__(self, parent: QWidget, session: Session) -> None:
        super().__init__(parent, "Library")
        self._session = session
        self._shapes = bundled_shapes()
        self._local: list[Listed] = []
        self._on_the_hub: list[Listed] = []
        self._models: list[str] = []  # Those that the filters let through.
        self.ratings: dict[str, Rating] = {}
        self.rating_numbers: set[int] = set()  # The requests under way.
        self._sets_format = False
        self._redraw = single_shot(self, _REDRAW_MS, self._show_rows)
        self._scan_number = 0
        self._then: Callable[[str], None] | None = None
        self.search = QLineEdit(placeholderText="Search, or type a hub id or a path")
        self.search.setAccessibleName("Search the library")
        self.search.installEventFilter(self)
        self.search.textChanged.connect(self._filter)
        self.search.returnPressed.connect(self._use)
        self.hub = Button("Search the hub", self._search_hub, icon="search")
        self.fits = QCheckBox("Only what fits")
        self.fits.toggled.connect(self._show_rows)
        self.least = Number(1, 100_000, 5, blank="Any speed")
        self.least.start = 10
        self.least.setAccessibleName("Least tokens a second")
        self.least.setToolTip(tip("The least estimated decode speed, in tokens a second"))
        self.least.edited.connect(self._show_rows)
        self.measure = Button("Measure this machine", session.measure_machine, kind="link")
        self.table = Table("Models")
        self.table.activated.connect(self._use)
        self._empty = EmptyState()
        self._pages = stack(self._empty, self.table)
        self._folders = column(spacing=0)
        add = Button("Add a folder…", self._ask_for_folder, icon="folder")
        self.use = Button("Use", self._use, kind="primary")
        config = Button("Try a config.json with random weights…", self._ask_for_config)
        speed = Label("At least", tone="muted"), (self.least, 1), Label("tok/s", tone="muted")
        filters = row((self.search, 5), self.hub, 10, self.fits, 10, *speed)
        about = Line("Speeds are estimates of decoding for one user, from a short measurement.")
        body = column(filters, (self._pages, 1), row((about, 1), self.measure), self._folders)
        self.arrange(body, add, config, STRETCH, self.use)
        self.resize(1240, 620)
        session.moved.connect(self._leave_machine)
        session.estimates_changed.connect(self._rate_again)
        self.follow(session.requests.work_changed)
        self.finished.connect(self._stop_rating)

    def ask(self, purpose: str, then: Callable[[str], None], *, sets_format: bool = False) -> None:
        """With `sets_format`, a model comes in the format that its row shows, if it needs that."""
        self._then, self._sets_format, self._on_the_hub = then, sets_format, []
        self.setWindowTitle(purpose)
        self.search.clear()
        self.search.setFocus()
        self._scan()
        self.present()

    def refresh(self) -> None:
        hint = "Takes a few seconds, and is kept for this device and backend"
        set_available(self.measure, self._session.obstacle_to_work, hint)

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
        self.reject()
        self._show(LibraryListed((), id=self._scan_number))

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
        self._local = [*map(listed_entry, event.entries), *map(listed_shape, self._shapes)]
        where = machine_name(self._session.state.remote)
        shapes = f"{counted(len(self._shapes), 'shape')} to time without a download"
        found = counted(len(event.entries), "model")
        self.subtitle.show_text(f"{found} on {where}, and {shapes}", "muted")
        self._rate_again()

    def _search_hub(self) -> None:
        self.subtitle.show_text("Searching the hub…", "muted")
        command = SearchHub(self.search.text())
        self._scan_number = self._session.send(command, self._found, on_failure=self._show_failure)

    def _found(self, event: LibraryListed) -> None:
        if event.id == self._scan_number:
            known = {each.model for each in self._local}
            self._on_the_hub = [listed_entry(e) for e in event.entries if e.model not in known]
            found = counted(len(self._on_the_hub), "further model")
            self.subtitle.show_text(f"The hub has {found}. Load downloads one.", "muted")
            self._rate(self._on_the_hub)

    def _stop_rating(self) -> None:
        while self.rating_numbers:
            self._session.requests.cancel(self.rating_numbers.pop())

    def _rate_again(self) -> None:
        self._stop_rating()
        self.ratings = {}
        self._rate([*self._on_the_hub, *self._local] if self.isVisible() else [])

    def _rate(self, listed: list[Listed]) -> None:
        self._show_rows()
        if models := tuple(each.model for each in listed if not each.obstacle):
            command = RateModels(models, replace(self._session.state.settings, quant="auto"))
            number = self._session.send(
                command, self._end_rating, on_event=self._note_rating, on_failure=self._end_rating
            )
            self.rating_numbers.add(number)

    def _note_rating(self, event: Event) -> None:
        if isinstance(event, ModelRated) and event.id in self.rating_numbers:
            self.ratings[event.rating.model] = event.rating
            if not self._redraw.isActive():
                self._redraw.start()

    def _end_rating(self, result: Result) -> None:
        if result.id in self.rating_numbers:
            self.rating_numbers.remove(result.id)
            if isinstance(result, Failed):
                self.subtitle.show_text(f"{result.cause} {result.remedy}", "bad")
            self._show_rows()

    def _way(self, model: str) -> Way | None:
        rating = self.ratings.get(model)
        return rating.best(self.least.number() or 0) if rating else None

    def _show_rows(self) -> None:
        """Ratings arrive while the user looks, so the selection and the view stay put."""
        at, least = self.table.selected(), self.least.number() or 0
        selected = at is not None and self._models[at]
        scrolled_to = self.table.verticalScrollBar().value()
        listed = [*self._local, *self._on_the_hub]
        if self.fits.isChecked() or least:
            listed = [each for each in listed if self._way(each.model)]
            listed.sort(key=lambda each: -self.ratings[each.model].parameters)
        self._models = [each.model for each in listed]
        self.table.show_rows(
            HEADERS, [each.row(self.ratings.get(each.model), least) for each in listed]
        )
        self._filter()
        if selected in self._models and self.table.shows(place := self._models.index(selected)):
            self.table.select(place)
            self.table.verticalScrollBar().setValue(scrolled_to)

    def _show_failure(self, failure: Failed) -> None:
        if failure.id == self._scan_number:
            self.subtitle.show_text(f"{failure.cause} {failure.remedy}", "bad")

    def _filter(self) -> None:
        text = self.search.text().strip()
        self.table.search(text)
        has_rows = self.table.selected() is not None
        self._pages.setCurrentIndex(int(has_rows))
        set_available(self.hub, "" if text else "Type a part of a name first.")
        if self.fits.isChecked() or self.least.number():
            is_measured = any(way.estimate for r in self.ratings.values() for way in r.ways)
            hint = "Ask for less." if is_measured else "Measure this machine to estimate speeds."
            self._empty.show_text("No model passes the filters", hint)
        elif text:
            self._empty.show_text(
                "No model matches", "Search the hub, or press Enter to use it as a hub id or path."
            )
        else:
            self._empty.show_text("No models yet", "Type a hub id, or add a folder of models.")
        set_available(self.use, "" if has_rows or text else "Nothing is selected.")

    def _use(self) -> None:
        at = self.table.selected()
        self._choose(self.search.text().strip() if at is None else self._models[at])

    def _choose(self, model: str) -> None:
        if model and self._then:
            way, is_filtered = self._way(model), self.fits.isChecked() or self.least.number()
            self._then(model)
            if self._sets_format and way and (is_filtered or way.quant != "auto"):
                self._session.edit(quant=way.quant, weight_budget=None)
            self.accept()
