"""The options of a benchmark, which Bench and Sweep share."""

from functools import partial

from msgspec.structs import replace
from PySide6.QtWidgets import QCheckBox, QWidget

from numadeck.errors import SettingsError
from numadeck_gui.link.session import Session
from numadeck_gui.widgets.controls import Field, Number
from numadeck_gui.widgets.layout import STRETCH, column, row

_MOST = 1 << 24
# The caption, the range, the step and the tool tip.
_FIELDS = {
    "prefill": ("Prompt tokens", 0, _MOST, 64, "0 skips prefill."),
    "decode": ("Decoded tokens", 0, _MOST, 16, "0 skips decoding."),
    "depth": ("Depth", 0, _MOST, 512, "Tokens already in the cache."),
    "users": ("Users", 1, 256, 1, "Sequences that run together. The rates count them all."),
    "repeats": ("Repeats", 1, 1000, 1, "More give smaller error bars."),
}


class WorkloadFields(QWidget):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self.numbers: dict[str, Number] = {}
        fields = []
        for name, (title, low, high, step, hint) in _FIELDS.items():
            self.numbers[name] = number = Number(low, high, step)
            number.edited.connect(partial(self._edit, name))
            fields.append((Field(title, number, hint), 1))
        self.warm_up = QCheckBox("Warm up")
        self.warm_up.clicked.connect(lambda checked: self._edit("warm_up", checked))
        self.setLayout(row(*fields, 4, column(STRETCH, self.warm_up, 5)))
        session.preferences_changed.connect(self._refresh)
        self._refresh()

    def _edit(self, name: str, value: object) -> None:
        preferences = self._session.preferences
        try:
            preferences.workload = replace(preferences.workload, **{name: value})
        except SettingsError as error:
            self._session.report_error(error)
        self._session.preferences_changed.emit()

    def _refresh(self) -> None:
        workload = self._session.preferences.workload
        for name, number in self.numbers.items():
            number.set_value(getattr(workload, name))
        self.warm_up.setChecked(workload.warm_up)
