"""The choice among the files of a folder or repository, each with its size and fit."""

from PySide6.QtWidgets import QWidget

from numadeck.checkpoints.choices import ModelChoice
from numadeck.generation.preview import ChoiceFit
from numadeck.planning.fit import format_bytes
from numadeck.service.commands import FitChoices
from numadeck.service.events import ChoiceFitted, Event, Failed
from numadeck_gui.requests import was_cancelled
from numadeck_gui.session import Session
from numadeck_gui.widgets.controls import Button
from numadeck_gui.widgets.dialog import Dialog
from numadeck_gui.widgets.layout import STRETCH, column
from numadeck_gui.widgets.table import Figure, Row, Table
from numadeck_gui.widgets.text import Label

_HEADERS = ("File", "Size", "Downloaded", "In memory", "Peak", "Fit")


class FileChoiceDialog(Dialog):
    """Sizes show at once, and each fit as soon as the file's header has been read."""

    def __init__(self, parent: QWidget, session: Session) -> None:
        super().__init__(parent, "Choose a file")
        self._session = session
        self._choices: tuple[ModelChoice, ...] = ()
        self.fits: dict[str, ChoiceFit] = {}
        self._request = 0
        self.table = Table("Files")
        self.table.activated.connect(self._use)
        self.use = Button("Use", self._use, kind="primary")
        note = "Fit is for the present settings with a full context. Weights download on Load."
        self.arrange(column(self.table, Label(note, "small", "muted")), STRETCH, self.use)
        self.resize(860, 460)
        self.finished.connect(self._stop)
        session.moved.connect(self.reject)

    def ask(self, choices: tuple[ModelChoice, ...]) -> None:
        self._stop()
        settings = self._session.state.settings
        self._choices = tuple(sorted(choices, key=lambda choice: choice.size_bytes))
        self.fits = {}
        self.subtitle.show_text(f"{settings.model} holds {len(choices)} models.", "muted")
        self._show_rows()
        self.table.selectRow(0)
        self.table.setFocus()
        self._request = self._session.send(
            FitChoices(settings, self._choices),
            lambda _: None,
            on_event=self._fitted,
            on_failure=self._failed,
        )
        self.present()

    def _stop(self) -> None:
        self._session.requests.cancel(self._request)

    def _fitted(self, event: Event) -> None:
        if isinstance(event, ChoiceFitted) and event.id == self._request:
            self.fits[event.fit.choice.model] = event.fit
            self._show_rows()

    def _failed(self, failure: Failed) -> None:
        if not was_cancelled(failure):
            self.subtitle.show_text(f"{failure.cause} {failure.remedy}", "bad")

    def _show_rows(self) -> None:
        at = self.table.currentIndex().row()
        self.table.show_rows(_HEADERS, [_row(c, self.fits.get(c.model)) for c in self._choices])
        self.table.selectRow(at)

    def _use(self) -> None:
        if (at := self.table.selected()) is not None:
            self._session.edit(model=self._choices[at].model)
            self.accept()


def _row(choice: ModelChoice, fit: ChoiceFit | None) -> Row:
    needs = (fit.weight_bytes, fit.peak_bytes) if fit else (0, 0)
    return (
        choice.name,
        Figure(choice.size_bytes, format_bytes(choice.size_bytes)),
        "yes" if choice.downloaded else "no",
        *(Figure(size, format_bytes(size) if size else "") for size in needs),
        fit.verdict if fit else "reading…",
    )
