"""A sortable, searchable table of plain rows."""

from collections.abc import Sequence
from typing import NamedTuple

from PySide6.QtCore import QAbstractTableModel, QModelIndex, QPersistentModelIndex, QSize, Qt
from PySide6.QtWidgets import QAbstractItemView, QHeaderView, QTableView

from numadeck_gui.widgets.text import LEFT, tip

_Index = QModelIndex | QPersistentModelIndex
_ROOT = QModelIndex()


class Figure(NamedTuple):
    """A cell that sorts by its number."""

    number: float
    text: str


Row = Sequence[str | Figure]


def _text(cell: str | Figure) -> str:
    return cell if isinstance(cell, str) else cell.text


class _Rows(QAbstractTableModel):
    # Sorts and filters in Python: a proxy model would call `data` millions of times for the
    # tensors of a large expert model.
    def __init__(self) -> None:
        super().__init__()
        self.headers: Sequence[str] = ()
        self.rows: Sequence[Row] = ()
        self.shown: list[int] = []
        self.words: list[str] = []
        self._order = (-1, False)

    def rowCount(self, parent: _Index = _ROOT) -> int:
        return len(self.shown)

    def columnCount(self, parent: _Index = _ROOT) -> int:
        return len(self.headers)

    def data(self, index: _Index, role: int = Qt.ItemDataRole.DisplayRole) -> str | None:
        if role not in (Qt.ItemDataRole.DisplayRole, Qt.ItemDataRole.ToolTipRole):
            return None
        text = _text(self.rows[self.shown[index.row()]][index.column()])
        return text if role == Qt.ItemDataRole.DisplayRole else tip(text)

    def headerData(
        self, section: int, orientation: Qt.Orientation, role: int = Qt.ItemDataRole.DisplayRole
    ) -> str | None:
        named = orientation == Qt.Orientation.Horizontal and role == Qt.ItemDataRole.DisplayRole
        return self.headers[section] if named and section < len(self.headers) else None

    def sort(self, column: int, order: Qt.SortOrder = Qt.SortOrder.AscendingOrder) -> None:
        self._order = column, order == Qt.SortOrder.DescendingOrder
        self.renew()

    def renew(self) -> None:
        self.beginResetModel()
        self.shown = [at for at, row in enumerate(self.rows) if self._matches(row)]
        column, descending = self._order
        if 0 <= column < len(self.headers):
            self.shown.sort(key=lambda at: self.rows[at][column], reverse=descending)
        self.endResetModel()

    def _matches(self, row: Row) -> bool:
        text = " ".join(map(_text, row)).casefold() if self.words else ""
        return all(word in text for word in self.words)


class Table(QTableView):
    """Its first column takes the spare width."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._rows = _Rows()
        self._rows.setParent(self)
        self.setModel(self._rows)
        self.setAccessibleName(name)
        self.setShowGrid(False)
        self.setWordWrap(False)
        self.setTabKeyNavigation(False)
        self.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        self.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectRows)
        self.setSelectionMode(QAbstractItemView.SelectionMode.SingleSelection)
        self.verticalHeader().hide()
        self.verticalHeader().setDefaultSectionSize(28)
        header = self.horizontalHeader()
        header.setDefaultAlignment(LEFT)
        header.setHighlightSections(False)
        header.setResizeContentsPrecision(60)
        header.setMaximumSectionSize(1200)
        header.setSortIndicator(-1, Qt.SortOrder.AscendingOrder)
        self.setSortingEnabled(True)

    def sizeHint(self) -> QSize:
        return QSize(256, 96)

    def show_rows(self, headers: Sequence[str], rows: Sequence[Row]) -> None:
        self._rows.headers, self._rows.rows = headers, rows
        self._rows.renew()
        self.resizeColumnsToContents()
        for column in range(1, len(headers)):
            self.setColumnWidth(column, min(self.columnWidth(column) + 8, 300))
        self.horizontalHeader().setSectionResizeMode(0, QHeaderView.ResizeMode.Stretch)

    def search(self, text: str) -> None:
        """Keep the rows that hold every word of `text`, and select the first."""
        self._rows.words = text.casefold().split()
        self._rows.renew()
        self.selectRow(0)

    def shows(self, at: int) -> bool:
        return at in self._rows.shown

    def select(self, at: int) -> None:
        """Select a row by its place in the rows that were given, without scrolling to it."""
        self.setAutoScroll(False)
        self.selectRow(self._rows.shown.index(at))
        self.setAutoScroll(True)

    def selected(self) -> int | None:
        """The selected row's place in the rows that were given."""
        index = self.currentIndex()
        return self._rows.shown[index.row()] if index.isValid() else None
