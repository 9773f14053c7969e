"""A reply as the tokens that it was made of, shaded, each with its alternatives."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cache
from typing import Literal

from PySide6.QtCore import Qt
from PySide6.QtGui import QHelpEvent, QTextCharFormat
from PySide6.QtWidgets import QWidget

from numadeck.protocol.results import TokenNote
from numadeck_gui.chat.text_box import TextBox, look
from numadeck_gui.shell import theme
from numadeck_gui.shell.theme import Theme
from numadeck_gui.widgets.layout import column
from numadeck_gui.widgets.text import Label

Shading = Literal["probability", "drafted"]

_STEP_TOKENS = 300
_BOX_TOKENS = 600
_LEVELS = 10
_LEGENDS: dict[Shading, str] = {
    "probability": "The stronger the shade, the less likely the token was.",
    "drafted": "Shaded tokens were drafted, and the model agreed.",
}


def describe_token(note: TokenNote) -> str:
    drafted = ", drafted" if note.was_drafted else ""
    others = (f"{chance:.1%}\t{text!r}" for text, chance in note.alternatives)
    return "\n".join([f"{note.text!r}: {note.probability:.1%}{drafted}", "Likeliest:", *others])


class _Tokens(TextBox):
    def __init__(self) -> None:
        super().__init__("Tokens")
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.notes: list[TokenNote] = []
        self.starts: list[int] = []

    def note_at(self, position: int) -> TokenNote:
        return self.notes[max(bisect_right(self.starts, position) - 1, 0)]

    def explain(self, event: QHelpEvent) -> str:
        hit = self.document().documentLayout().hitTest(event.pos(), Qt.HitTestAccuracy.ExactHit)
        return describe_token(self.note_at(hit)) if hit >= 0 else ""


class TokenView(QWidget):
    def __init__(self, shading: Shading) -> None:
        super().__init__()
        self._shading, self._count = shading, 0
        self.boxes: list[_Tokens] = []
        self.caption = Label(f"{_LEGENDS[shading]} Point at one for its alternatives.", "small")
        self.caption.set_tone("muted")
        self.caption.setWordWrap(True)
        self._column = column(4, self.caption, spacing=0)
        self.setLayout(self._column)

    def advance(self, notes: Sequence[TokenNote]) -> bool:
        """Draws some more of them. False once there are none."""
        if not (more := notes[self._count : self._count + _STEP_TOKENS]):
            return False
        if not self.boxes or len(self.boxes[-1].notes) >= _BOX_TOKENS:
            self._add_box()
        box = self.boxes[-1]
        cursor = box.end()
        cursor.beginEditBlock()
        for note in more:
            box.notes.append(note)
            box.starts.append(cursor.position())
            # A line break has no room for its shade.
            cursor.insertText(note.text.replace("\n", " \n"), self._look(note))
            self._count += 1
            if len(box.notes) >= _BOX_TOKENS:
                break
        cursor.endEditBlock()
        return True

    def _add_box(self) -> None:
        self.boxes.append(box := _Tokens())
        self._column.insertWidget(len(self.boxes) - 1, box)
        box.cursorPositionChanged.connect(self._follow_cursor)

    def _follow_cursor(self) -> None:
        """For the keyboard, which has no tool tips."""
        for box in self.boxes:
            if box.hasFocus():
                note = box.note_at(box.textCursor().position())
                self.caption.setText("   ".join(describe_token(note).expandtabs(1).splitlines()))

    def _look(self, note: TokenNote) -> QTextCharFormat:
        doubt = round((1 - note.probability) * _LEVELS)
        level = doubt if self._shading == "probability" else note.was_drafted * _LEVELS * 2 // 3
        return _shade(self._shading, level, theme.current())


@cache
def _shade(shading: Shading, level: int, colours: Theme) -> QTextCharFormat:
    characters = look()
    if level:
        colour = colours.node(1) if shading == "probability" else colours.tone("good")
        characters.setBackground(theme.blend(colour, 0.5 * level / _LEVELS))
    return characters
