"""What the panels share: a heading, and controls that are bound to settings."""

from collections.abc import Iterable, Set
from typing import Any

from PySide6.QtWidgets import QCheckBox, QLayout, QWidget

from numadeck.protocol import reports
from numadeck.protocol.events import Failed
from numadeck.settings import SETTINGS, settings_in
from numadeck.settings.readers import Count, OneOf
from numadeck_gui.formatting import setting_names
from numadeck_gui.link.session import Session
from numadeck_gui.model.state import State
from numadeck_gui.widgets.controls import Control, Field, Number, Option, set_available
from numadeck_gui.widgets.layout import Item, column, row
from numadeck_gui.widgets.notice import Notice
from numadeck_gui.widgets.text import Label, Line, tip

MODEL_SETTINGS = settings_in("Model")
QUANTIZATION_SETTINGS = settings_in("Formats", "Capacity")
DEVICE_SETTINGS = frozenset(SETTINGS) - MODEL_SETTINGS - QUANTIZATION_SETTINGS
_MODEL_FAILURES = ("CheckpointError", "UnsupportedModelError")


def failure_among(state: State, names: Set[str]) -> Failed | None:
    """What is wrong with one of these settings, if anything."""
    failures = filter(None, (state.rejected_edit, state.refusal))
    return next((failure for failure in failures if _setting_of(failure) in names), None)


def _setting_of(failure: Failed) -> str:
    if failure.setting in SETTINGS:
        return failure.setting
    return "model" if failure.kind in _MODEL_FAILURES else "device"


def why_unused(state: State, name: str) -> str:
    """Why a setting has no effect on the chosen backend, if it has none."""
    return state.abilities.why_unused(name) if state.abilities else ""


def section(title: str, note: str, *body: Item) -> QLayout:
    notes = [Label(note, "small", "muted", wrap=True)] if note else []
    return column(Label(title, "heading", "muted"), *notes, *body, spacing=6)


def auto_text(chosen: object = None) -> str:
    return f"Auto → {chosen}" if chosen else "Auto"


def with_auto(values: Iterable[str], chosen: object = None) -> list[Option]:
    return [Option("auto", auto_text(chosen)), *(Option(value, value) for value in values)]


def options_of(name: str, chosen: object = None) -> list[Option]:
    """The values that a setting is declared to take, and what Auto chose among them."""
    reader = SETTINGS[name].reader
    assert isinstance(reader, OneOf)
    return [Option(each, auto_text(chosen) if each == "auto" else each) for each in reader.choices]


def count_box(name: str, blank: str = "") -> Number:
    """For a setting's declared range, in which a step doubles or halves."""
    reader = SETTINGS[name].reader
    assert isinstance(reader, Count)
    return Number(1, reader.highest, blank=blank, doubling=True)


def check_box(name: str) -> QCheckBox:
    box = QCheckBox(SETTINGS[name].title)
    box.setToolTip(tip(SETTINGS[name].help))
    return box


def chosen(choice: reports.Choice | None, setting: object) -> str:
    """What Auto chose, if the setting was left to it."""
    return choice.value if choice and setting in ("auto", None) else ""


def explain(choice: reports.Choice | None) -> str:
    return f"{choice.value}: {choice.reason}." if choice else ""


def show_failure(notice: Notice, failure: Failed | None, session: Session) -> None:
    """Load is disabled meanwhile, so the notice offers the way on."""
    if failure:
        verb = "Dismiss" if failure is session.state.rejected_edit else "Retry"
        notice.report(failure.cause, failure.remedy, action=(verb, session.retry), closable=False)
    else:
        notice.hide()


class Form:
    """Controls that each edit the setting they are named after."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.fields: dict[str, Field] = {}

    def add(self, name: str, control: Control, *, bound: bool = True) -> Field:
        """A control that is not `bound` leaves the editing to its owner."""
        if bound:
            control.edited.connect(lambda value: self._session.edit(**{name: value}))
        self.fields[name] = Field(SETTINGS[name].title, control, SETTINGS[name].help)
        return self.fields[name]

    def show(self, name: str, value: Any, reason_against: str = "", why: str = "") -> None:
        """`why` explains what Auto chose."""
        field, state = self.fields[name], self._session.state
        field.control.set_value(value)
        field.mark(name in state.changed)
        if (failure := state.failure) and failure.setting == name:
            field.caption.show_text(f"{field.title} ✕", "bad", f"{failure.cause} {failure.remedy}")
        set_available(field.control, reason_against, f"{field.hint}\n{why}".strip())


class Panel(QWidget):
    def __init__(self, session: Session, title: str) -> None:
        super().__init__()
        self.session = session
        self.form = Form(session)
        self.notice = Notice()
        self.marker = Line(tone="warning")
        self._title = Label(title, "heading", "muted")
        self.setAccessibleName(f"{title} panel")

    def arrange(self, links: Iterable[Item], *body: QWidget | QLayout) -> None:
        heading = row(self._title, 4, (self.marker, 1), *links, spacing=4)
        self.setLayout(column(heading, *body, spacing=5, margins=(14, 7, 14, 8)))

    def mark_changes(self, own: Set[str]) -> None:
        state = self.session.state
        if names := setting_names(state.changed & own):
            detail = f"Differs from the loaded model: {names}. Load again to apply it."
            self.marker.show_text(f"• {names} changed", "warning", detail)
        elif names := setting_names(state.tuned & own):
            detail = f"Tune chose {names}. Another model takes that back."
            self.marker.show_text(f"tuned: {names}", "accent", detail)
        else:
            self.marker.show_text("")
