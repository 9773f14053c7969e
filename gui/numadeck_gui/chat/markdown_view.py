"""Markdown as a column of text boxes and code cards, of which only the end is ever redone."""

from typing import NamedTuple

from PySide6.QtGui import QTextCursor
from PySide6.QtWidgets import QWidget

from numadeck_gui.chat.code_card import CodeCard
from numadeck_gui.chat.prose import GAP, Prose
from numadeck_gui.model.growing_markdown import GrowingMarkdown
from numadeck_gui.model.markdown import Code, Part
from numadeck_gui.shell.theme import Tone
from numadeck_gui.widgets.layout import column

_STEP_CHARACTERS = 1200
_BOX_CHARACTERS = 6000  # Qt lays out all of a box again when a table in it changes.


class _Drawn(NamedTuple):
    part: Part
    box: int
    position: int


class MarkdownView(QWidget):
    def __init__(self, tone: Tone = "text") -> None:
        super().__init__()
        self._tone = tone
        self._source = GrowingMarkdown()
        self._drawn: list[_Drawn] = []
        self.boxes: list[Prose | CodeCard] = []
        self._column = column(spacing=GAP)
        self.setLayout(self._column)

    def advance(self, text: str) -> bool:
        """Draws some more of a text that only grows. False once there is none."""
        if not (more := text[self._source.length :][:_STEP_CHARACTERS]):
            return False
        same, parts = self._source.add(more), self._source.parts
        while same < min(len(parts), len(self._drawn)) and parts[same] == self._drawn[same].part:
            same += 1
        self._redraw_from(same, parts)
        return True

    def plain_text(self) -> str:
        return "\n".join(box.document().toPlainText() for box in self.boxes)

    def _redraw_from(self, first: int, parts: list[Part]) -> None:
        edits: dict[int, QTextCursor] = {}  # So that each box is laid out once.

        def edit(at: int) -> Prose | CodeCard:
            if at not in edits:
                edits[at] = QTextCursor(self.boxes[at].document())
                edits[at].beginEditBlock()
            return self.boxes[at]

        for _, at, position in reversed(self._drawn[first:]):
            edit(at).cut_from(position)
        del self._drawn[first:]
        for part in parts[first:]:
            box = edit(at := self._box_for(part, edits))
            self._drawn.append(_Drawn(part, at, box.document().characterCount() - 1))
            box.write(part)  # type: ignore[arg-type]
        for cursor in edits.values():
            cursor.endEditBlock()
        self._drop_from(self._drawn[-1].box + 1 if self._drawn else 0)

    def _box_for(self, part: Part, edits: dict[int, QTextCursor]) -> int:
        kind = CodeCard if isinstance(part, Code) else Prose
        at = self._drawn[-1].box if self._drawn else -1
        if at >= 0 and isinstance(last := self.boxes[at], kind):
            has_room = last.document().characterCount() < _BOX_CHARACTERS
            if part.continues if isinstance(part, Code) else has_room:
                return at
        at += 1
        if at < len(self.boxes) and not isinstance(self.boxes[at], kind):
            for later in [each for each in edits if each >= at]:
                edits.pop(later).endEditBlock()
            self._drop_from(at)
        if at == len(self.boxes):
            self.boxes.append(CodeCard() if isinstance(part, Code) else Prose(self._tone))
            self._column.addWidget(self.boxes[at])
        return at

    def _drop_from(self, first: int) -> None:
        while len(self.boxes) > first:
            self._column.removeWidget(box := self.boxes.pop())
            box.hide()
            box.deleteLater()
