"""A table whose selection outlives new rows and sorting."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from PySide6.QtCore import QItemSelection, QItemSelectionModel, Signal

from numadeck_gui.widgets.table import Row, Table

_Flag = QItemSelectionModel.SelectionFlag


class KeyedTable(Table):
    picked = Signal()  # The user changed the selection.

    def __init__(self, name: str, *, several: bool = False) -> None:
        super().__init__(name)
        self.chosen: list[Any] = []  # Keys, in the order of their selection.
        self._keys: Sequence[Hashable] = ()
        self._is_restoring = False
        if several:
            self.setSelectionMode(self.SelectionMode.ExtendedSelection)
        self.selectionModel().selectionChanged.connect(self._read_selection)
        self._rows.modelReset.connect(lambda: self.choose(self.chosen))

    def show_keyed(self, headers: Sequence[str], rows: dict[Any, Row]) -> None:
        self._keys, scrolled_to = list(rows), self.verticalScrollBar().value()
        self.show_rows(headers, list(rows.values()))
        self.verticalScrollBar().setValue(scrolled_to)

    def choose(self, keys: Iterable[Hashable]) -> None:
        places = {self._keys[at]: place for place, at in enumerate(self._rows.shown)}
        self.chosen = [key for key in keys if key in places]
        selection, model = QItemSelection(), self.selectionModel()
        for key in self.chosen:
            selection.select(self._rows.index(places[key], 0), self._rows.index(places[key], 0))
        self._is_restoring = True
        model.select(selection, _Flag.ClearAndSelect | _Flag.Rows)
        if self.chosen:
            self.setAutoScroll(False)  # New rows must not pull the view away from its reader.
            model.setCurrentIndex(self._rows.index(places[self.chosen[-1]], 0), _Flag.NoUpdate)
            self.setAutoScroll(True)
        self._is_restoring = False

    def _read_selection(self) -> None:
        if not self._is_restoring:
            rows = self.selectionModel().selectedRows()
            keys = dict.fromkeys(self._keys[self._rows.shown[index.row()]] for index in rows)
            self.chosen = [key for key in dict.fromkeys((*self.chosen, *keys)) if key in keys]
            self.picked.emit()
