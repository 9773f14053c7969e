"""The evaluated text, shaded where the quantized model differs."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import partial

from PySide6.QtCore import QEvent, Qt
from PySide6.QtGui import QTextBlockFormat, QTextCharFormat, QTextCursor
from PySide6.QtWidgets import QFrame, QSizePolicy, QTextEdit

from numadeck.protocol.figures import plain_number
from numadeck.protocol.quality_report import TokenDifference
from numadeck_gui.charts.chart import Key, Legend
from numadeck_gui.formatting import joined
from numadeck_gui.shell import theme
from numadeck_gui.widgets.controls import Button, set_available
from numadeck_gui.widgets.layout import column, row
from numadeck_gui.widgets.text import Label, Line, tip

_PAGE = 2048  # Tokens laid out at once, however long the text is.
_FULL_KL = 1.0  # One scale for every run, so that a better format looks paler.


class TokenText(QFrame):
    def __init__(self) -> None:
        self._tokens: Sequence[TokenDifference] = ()
        super().__init__()
        self.setObjectName("card")
        self._differing: list[int] = []
        self._first, self._at = 0, -1
        self._ends: list[int] = []  # In the document, of each token of the page.
        self._legend, self.detail = Legend(), Line(tone="text")
        self.text = QTextEdit(readOnly=True, tabChangesFocus=True, undoRedoEnabled=False)
        self.text.setTextInteractionFlags(
            Qt.TextInteractionFlag.TextSelectableByKeyboard
            | Qt.TextInteractionFlag.TextSelectableByMouse
        )
        self.text.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)
        self.text.setAccessibleName("Tokens of the text")
        self.text.cursorPositionChanged.connect(self._follow_cursor)
        self.previous = Button("Previous", partial(self._step, -1), kind="link")
        self.next = Button("Next", partial(self._step, 1), kind="link")
        self.more = Button("", self._turn_page, kind="link")
        heading = row(Label("Tokens", "strong"), self.more, (self._legend, 1))
        footer = row((self.detail, 1), self.previous, self.next, spacing=2)
        self.setLayout(column(heading, (self.text, 1), footer, spacing=4, margins=(12, 9, 12, 7)))

    def show_tokens(self, tokens: Sequence[TokenDifference]) -> None:
        self._tokens = tokens
        self._differing = [at for at, token in enumerate(tokens) if not token.agrees]
        for button in (self.previous, self.next):
            reason = "" if self._differing else "The top token never differs."
            set_available(button, reason, "Go to a place where the top token differs")
        self.more.setVisible(len(tokens) > _PAGE)
        self._show_page(0)
        self._at = -1
        predicted = sum(token.kl is not None for token in tokens)
        self.detail.show_text(f"The top token differs at {len(self._differing):,} of {predicted:,}")

    def changeEvent(self, event: QEvent) -> None:
        super().changeEvent(event)
        if event.type() == QEvent.Type.StyleChange and self._tokens:
            self._show_page(self._first)

    def _show_page(self, first: int) -> None:
        colours = theme.current()
        self._first, self._ends = first, []
        self.text.blockSignals(True)
        self.text.clear()
        cursor = QTextCursor(self.text.document())
        plain, spacing = QTextCharFormat(), QTextBlockFormat()
        plain.setFont(theme.font("reading"))
        spacing.setLineHeight(135, QTextBlockFormat.LineHeightTypes.ProportionalHeight.value)
        cursor.beginEditBlock()
        cursor.setBlockFormat(spacing)
        for token in self._tokens[first : first + _PAGE]:
            look, strength = QTextCharFormat(plain), min((token.kl or 0) / _FULL_KL, 1)
            look.setToolTip(tip(_describe(token)))
            look.setFontUnderline(not token.agrees)
            if token.agrees:
                look.setBackground(theme.blend(colours.tone("accent"), 0.4 * strength))
            else:
                look.setBackground(theme.blend(colours.node(1), 0.24 + 0.3 * strength))
            word = token.text.lstrip(" ") or token.text
            cursor.insertText(token.text.removesuffix(word), plain)
            cursor.insertText(word, look)
            self._ends.append(cursor.position())
        cursor.endEditBlock()
        self.text.moveCursor(QTextCursor.MoveOperation.Start)
        self.text.blockSignals(False)
        self.more.setText(f"Page {first // _PAGE + 1} of {-(-len(self._tokens) // _PAGE)} ›")
        differs = Key("Top token differs", theme.blend(colours.node(1), 0.6))
        self._legend.show_keys([differs, Key("KL", theme.blend(colours.tone("accent"), 0.5))])

    def _turn_page(self) -> None:
        self._show_page(self._first + _PAGE if self._first + _PAGE < len(self._tokens) else 0)
        self._at = self._first - 1

    def _step(self, direction: int) -> None:
        differing = self._differing
        place = (
            bisect_right(differing, self._at)
            if direction > 0
            else bisect_left(differing, self._at) - 1
        )
        at = differing[place % len(differing)]
        if at - at % _PAGE != self._first:
            self._show_page(at - at % _PAGE)
        cursor = self.text.textCursor()
        cursor.setPosition(self._ends[at % _PAGE - 1] if at % _PAGE else 0)
        cursor.setPosition(self._ends[at % _PAGE], QTextCursor.MoveMode.KeepAnchor)
        self.text.setTextCursor(cursor)
        self._show_token(at)

    def _follow_cursor(self) -> None:
        if self._ends:
            self._show_token(
                self._first + bisect_left(self._ends, self.text.textCursor().position())
            )

    def _show_token(self, at: int) -> None:
        self._at = at
        self.detail.show_text(_describe(self._tokens[at]))


def _describe(token: TokenDifference) -> str:
    if token.kl is None:
        return f"{token.text!r} is given, not predicted"
    choices = f"Source {token.source_choice!r}, quantized {token.choice!r}"
    return joined("The same top token" if token.agrees else choices, f"KL {plain_number(token.kl)}")
