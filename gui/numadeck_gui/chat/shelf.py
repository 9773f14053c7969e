"""The list of saved conversations."""

import re
from collections.abc import Callable
from datetime import date, datetime
from functools import partial
from pathlib import Path

from PySide6.QtCore import QAbstractListModel, QModelIndex, QPersistentModelIndex, QRectF, QSize, Qt
from PySide6.QtGui import QAction, QKeySequence, QPainter, QShowEvent
from PySide6.QtWidgets import (
    QFileDialog,
    QListView,
    QMenu,
    QStyle,
    QStyledItemDelegate,
    QStyleOptionViewItem,
    QWidget,
)

from numadeck.errors import StorageError
from numadeck.records import chat_export
from numadeck.records.chat_store import Listed, Notes
from numadeck.records.conversation import Conversation
from numadeck.storage import write_atomically
from numadeck_gui.chat.archive import Archive
from numadeck_gui.chat.dialogue import Dialogue
from numadeck_gui.formatting import counted
from numadeck_gui.shell import theme
from numadeck_gui.timers import single_shot
from numadeck_gui.widgets.controls import Button, Entry
from numadeck_gui.widgets.dialog import ask_for_path
from numadeck_gui.widgets.layout import column, row
from numadeck_gui.widgets.notice import Notice
from numadeck_gui.widgets.text import RIGHT, Line, draw_text, text_width, tip

_Index = QModelIndex | QPersistentModelIndex
_ROOT = QModelIndex()
_LIST_DELAY_MS = 120
_EXPORTS = {"Markdown": (".md", chat_export.as_markdown), "JSON": (".json", chat_export.as_json)}


class _Titles(QAbstractListModel):
    def __init__(self, rename: Callable[[str, str], object]) -> None:
        super().__init__()
        self.entries: list[Listed] = []
        self._rename = rename

    def rowCount(self, parent: _Index = _ROOT) -> int:
        return 0 if parent.isValid() else len(self.entries)

    def data(self, index: _Index, role: int = Qt.ItemDataRole.DisplayRole) -> str | None:
        title = self.entries[index.row()].title
        if role == Qt.ItemDataRole.ToolTipRole:
            return tip(title)
        return title if role in (Qt.ItemDataRole.DisplayRole, Qt.ItemDataRole.EditRole) else None

    def flags(self, index: _Index) -> Qt.ItemFlag:
        return super().flags(index) | Qt.ItemFlag.ItemIsEditable

    def setData(self, index: _Index, value: str, role: int = Qt.ItemDataRole.EditRole) -> bool:
        if title := " ".join(value.split())[:200]:
            self._rename(self.entries[index.row()].id, title)
        return bool(title)


class _Row(QStyledItemDelegate):
    def sizeHint(self, option: QStyleOptionViewItem, index: _Index) -> QSize:
        return QSize(100, 28)

    def paint(self, painter: QPainter, option: QStyleOptionViewItem, index: _Index) -> None:
        titles, box = index.model(), QRectF(option.rect)
        assert isinstance(titles, _Titles)
        if option.state & QStyle.StateFlag.State_Selected:
            painter.fillRect(box, theme.current().accent_wash)
        entry, box = titles.entries[index.row()], box.adjusted(8, 0, -8, 0)
        when = datetime.fromtimestamp(entry.time_s)
        shape = "%H:%M" if when.date() == date.today() else "%d %b"
        day = when.strftime(shape if when.year == date.today().year else "%b %Y")
        draw_text(painter, box, day, align=RIGHT)
        draw_text(
            painter,
            box.adjusted(0, 0, -text_width(day, "small") - 6, 0),
            entry.title,
            "body",
            "text",
        )


class Shelf(QWidget):
    def __init__(self, archive: Archive, dialogue: Dialogue) -> None:
        super().__init__()
        self._archive, self._dialogue = archive, dialogue
        self._deleted: list[tuple[Conversation, Notes]] = []
        self._is_marking = False
        self.undo = Notice()  # The chat shows it, where there is room.
        self.search = Entry("Search")
        self.search.setAccessibleName("Search the chats")
        self.search.setClearButtonEnabled(True)
        self.titles, self.list, self.count = _Titles(self._rename), QListView(), Line()
        self.list.setAccessibleName("Chats")
        self.list.setModel(self.titles)
        self.list.setItemDelegate(_Row(self.list))
        self.list.setUniformItemSizes(True)
        self.list.setEditTriggers(QListView.EditTrigger.NoEditTriggers)
        self.list.setContextMenuPolicy(Qt.ContextMenuPolicy.ActionsContextMenu)
        self.list.selectionModel().selectionChanged.connect(self._open_selected)
        self.rename = self._action(
            "Rename", lambda _: self.list.edit(self.list.currentIndex()), "F2"
        )
        self.exports = {
            kind: self._action(f"Export as {kind}…", partial(self._ask_where, kind))
            for kind in _EXPORTS
        }
        self.delete = self._action("Delete", self._delete, "Del")
        self.more = Button("Rename, export or delete", kind="icon", icon="more")
        self.more.setMenu(menu := QMenu(self))
        menu.addActions(self.list.actions())
        self.temporary = Button(
            "Temporary chat", partial(dialogue.start, is_temporary=True), kind="link"
        )
        self.temporary.setToolTip(tip("A chat of which nothing is saved (Ctrl+Shift+N)"))
        foot = row((self.count, 1), self.temporary)
        self.setLayout(
            column(row((self.search, 1), self.more, spacing=4), (self.list, 1), foot, spacing=6)
        )
        self.setFixedWidth(230)
        self._soon = single_shot(self, _LIST_DELAY_MS, self._read)
        self.search.textChanged.connect(lambda: self._soon.start())
        archive.changed.connect(self._soon.start)
        dialogue.opened.connect(self._mark_open)

    @property
    def is_reading(self) -> bool:
        return self._soon.isActive()

    def export(self, id: str, kind: str, path: str) -> None:
        def write() -> None:
            if (conversation := self._archive.store.read(id)) is None:
                raise StorageError("That chat has been deleted in another window.")
            write_atomically(Path(path), _EXPORTS[kind][1](conversation))

        self._archive.read(write, lambda _: self.count.show_text(f"Saved {Path(path).name}"))

    def showEvent(self, event: QShowEvent) -> None:
        self._read()

    def _action(self, text: str, act: Callable[[Listed], object], keys: str = "") -> QAction:
        action = QAction(text, self.list)
        action.setShortcut(QKeySequence(keys))
        action.setShortcutContext(Qt.ShortcutContext.WidgetShortcut)
        action.triggered.connect(lambda: (entry := self._selected()) and act(entry))
        self.list.addAction(action)
        return action

    def _selected(self) -> Listed | None:
        rows = self.list.selectionModel().selectedRows()
        return self.titles.entries[rows[0].row()] if rows else None

    def _read(self) -> None:
        if self.isVisible():
            self._archive.read(partial(self._archive.store.listed, self.search.text()), self._show)

    def _show(self, entries: list[Listed]) -> None:
        if self.list.state() == QListView.State.EditingState:
            self._soon.start()
            return
        if [each[:2] for each in entries] != [each[:2] for each in self.titles.entries]:
            place = self.list.verticalScrollBar().value()
            self.titles.beginResetModel()
            self.titles.entries = entries
            self.titles.endResetModel()
            self._mark_open()
            self.list.verticalScrollBar().setValue(place)
        self.titles.entries = entries
        self.count.show_text(
            f"{len(entries):,} found" if self.search.text() else counted(len(entries), "chat")
        )

    def _mark_open(self) -> None:
        ids, own = [each.id for each in self.titles.entries], self._dialogue.conversation.id
        self._is_marking = True
        self.list.setCurrentIndex(self.titles.index(ids.index(own)) if own in ids else _ROOT)
        self._is_marking = False
        self._offer_actions()

    def _open_selected(self) -> None:
        self._offer_actions()
        if not self._is_marking and (entry := self._selected()):
            self._dialogue.open(entry.id)

    def _offer_actions(self) -> None:
        for action in self.list.actions():
            action.setEnabled(self._selected() is not None)

    def _rename(self, id: str, title: str) -> None:
        if self._dialogue.conversation.id == id:
            self._dialogue.conversation.title = title
        self._archive.write(partial(self._archive.store.amend, id, "title", title))

    def _ask_where(self, kind: str, entry: Listed) -> None:
        name = re.sub(r"[^\w -]+", "", entry.title)[:60].strip() or "chat"
        then, mode = partial(self.export, entry.id, kind), QFileDialog.FileMode.AnyFile
        ask_for_path(self, f"Export as {kind}", mode, then, name + _EXPORTS[kind][0])

    def _delete(self, entry: Listed) -> None:
        self._dialogue.abandon(entry.id)
        self._archive.write(partial(self._archive.store.delete, entry.id), self._offer_undo)

    def _offer_undo(self, deleted: tuple[Conversation, Notes] | None = None) -> None:
        self._deleted += [deleted] if deleted else []
        self.undo.hide()
        if self._deleted:
            cause = f"Deleted “{self._deleted[-1][0].title}”."
            self.undo.report(cause, tone="warning", action=("Undo", self._restore))

    def _restore(self) -> None:
        conversation, notes = deleted = self._deleted[-1]

        def restored(_: None) -> None:
            self._deleted = [each for each in self._deleted if each is not deleted]
            self._dialogue.open(conversation.id)
            self._offer_undo()

        self.undo.hide()
        self._archive.write(partial(self._archive.store.save, conversation, [], notes), restored)
