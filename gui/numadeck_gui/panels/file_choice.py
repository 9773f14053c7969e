"""The choice among the files of a folder or repository, each with its size and fit."""

from PySide6.QtWidgets import QWidget

from numadeck.protocol.commands import FitChoices
from numadeck.protocol.events import ChoiceFitted, Event, Failed
from numadeck.protocol.preview import ChoiceFit
from numadeck.protocol.reports import ModelChoice
from numadeck.units import format_bytes
from numadeck_gui.link.requests import was_cancelled
from numadeck_gui.link.session import Session
from numadeck_gui.widgets.controls import Button, set_available
from numadeck_gui.widgets.dialog import Dialog
from numadeck_gui.widgets.layout import STRETCH, column
from numadeck_gui.widgets.table import Figure, Row, Table
from numadeck_gui.widgets.text import Label

_HEADERS = ("File", "Size", "Downloaded", "In memory", "Peak", "Fit")
_NOTE = "Fit is for the present settings with a full context. Nothing is downloaded before Load."


class FileChoiceDialog(Dialog):
    """Sizes show at once, and each fit as soon as the file's header has been read."""

    def __init__(self, parent: QWidget, session: Session) -> None:
        super().__init__(parent, "Choose a file")
        self._session = session
        self._choices: tuple[ModelChoice, ...] = ()
        self.fits: dict[str, ChoiceFit] = {}
        self._request = 0
        self._unknown = "reading…"  # The fit of a file whose header has not come.
        self.table = Table("Files")
        self.table.activated.connect(self._use)
        self.use = Button("Use", self._use, kind="primary")
        self.note = Label(style="small", wrap=True)
        self.table.selectionModel().selectionChanged.connect(self._show_selected)
        self.arrange(column((self.table, 1), self.note), STRETCH, self.use)
        self.resize(860, 460)
        self.finished.connect(self._stop)
        session.moved.connect(self.reject)

    def ask(self, choices: tuple[ModelChoice, ...]) -> None:
        self._stop()
        settings = self._session.state.settings
        self._choices = tuple(sorted(choices, key=lambda choice: choice.size_bytes))
        self.fits, self._unknown = {}, "reading…"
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
        if failure.id == self._request:
            self._unknown = "not read"
            self._show_rows()
        if not was_cancelled(failure):
            self.subtitle.show_text(f"{failure.cause} {failure.remedy}", "bad")

    def _show_rows(self) -> None:
        at = self.table.selected()
        rows = [_row(each, self.fits.get(each.model), self._unknown) for each in self._choices]
        self.table.show_rows(_HEADERS, rows)
        if at is not None and at < len(self._choices):
            self.table.select(at)

    def _problem(self) -> str:
        at = self.table.selected()
        fit = None if at is None else self.fits.get(self._choices[at].model)
        return fit.problem if fit else ""

    def _show_selected(self) -> None:
        problem = self._problem()
        self.note.setText(problem or _NOTE)
        self.note.set_tone("bad" if problem else "muted")
        set_available(self.use, problem)

    def _use(self) -> None:
        if (at := self.table.selected()) is not None and not self._problem():
            self._session.edit(model=self._choices[at].model)
            self.accept()


def _row(choice: ModelChoice, fit: ChoiceFit | None, unknown: str) -> Row:
    needs = (fit.weight_bytes, fit.peak_bytes) if fit else (0, 0)
    # A problem's whole sentence would squeeze the names, so it goes under the table.
    verdict = unknown if fit is None else "cannot load" if fit.problem else fit.verdict
    return (
        choice.name,
        Figure(choice.size_bytes, format_bytes(choice.size_bytes)),
        "yes" if choice.downloaded else "no",
        *(Figure(size, format_bytes(size) if size else "") for size in needs),
        verdict,
    )
