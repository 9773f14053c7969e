"""The window's side of the chat store: everything happens off its thread."""

import copy
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from msgspec.structs import replace
from PySide6.QtCore import QObject, Signal

from numadeck.records.chat_store import ChatStore, Notes
from numadeck.records.conversation import Conversation, Turn
from numadeck_gui.workbench.disk import Disk

_Value = TypeVar("_Value")


class Archive(QObject):
    changed = Signal()  # By this window or another.
    touched = Signal()  # The file is not as it was at the last look.
    failed = Signal(object)

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.store, self.disk = ChatStore(), Disk()
        self._stamp: tuple[int, int] | None = None
        # Turns whose saving failed. Only the disk's thread uses it.
        self._unsaved: set[str] = set()

    def read(self, job: Callable[[], _Value], then: Callable[[_Value], object]) -> None:
        self.disk.run(job, then, self.failed.emit)

    def write(
        self, job: Callable[[], _Value], then: Callable[[_Value], object] | None = None
    ) -> None:
        def done(value: _Value) -> None:
            if then:
                then(value)
            self.changed.emit()

        self.disk.run(job, done, self.failed.emit)

    def save(self, conversation: Conversation, turns: Sequence[Turn], notes: Notes) -> None:
        """They go on growing, so the disk gets them as they are now."""
        conversation.time_s = time.time()
        frozen = {turn: replace(turn, reply=copy.copy(turn.reply)) for turn in turns}
        whole = replace(conversation, turns=[frozen.get(each, each) for each in conversation.turns])
        self.write(partial(self._save, whole, {turn.id for turn in turns}, notes))

    def look_for_changes(self) -> None:
        if not self.disk.pending:
            self.read(self.store.stamp, self._compare)

    def _save(self, conversation: Conversation, ids: set[str], notes: Notes) -> None:
        self._unsaved |= ids
        changed = [turn for turn in conversation.turns if turn.id in self._unsaved]
        self.store.save(conversation, changed, notes)
        self._unsaved -= {turn.id for turn in changed}

    def _compare(self, stamp: tuple[int, int]) -> None:
        if stamp != self._stamp:
            self._stamp = stamp
            self.changed.emit()
            self.touched.emit()
