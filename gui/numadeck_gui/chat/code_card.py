"""A block of code, in colours, with its language and a Copy button."""

from functools import cache, lru_cache
from itertools import groupby

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.lexers.special import TextLexer
from pygments.styles import get_style_by_name
from pygments.token import _TokenType
from pygments.util import ClassNotFound
from PySide6.QtGui import QColor, QTextCharFormat, QTextDocument
from PySide6.QtWidgets import QFrame

from numadeck_gui.chat.prose import INDENT
from numadeck_gui.chat.text_box import TextBox, look
from numadeck_gui.model.markdown import Code
from numadeck_gui.shell import theme
from numadeck_gui.shell.theme import ThemeName
from numadeck_gui.widgets.controls import copy_button
from numadeck_gui.widgets.layout import column, frame, row
from numadeck_gui.widgets.text import Line

_STYLES: dict[ThemeName, str] = {"dark": "github-dark", "light": "xcode"}


class CodeCard(QFrame):
    def __init__(self) -> None:
        super().__init__()
        self.language, self.text = Line(), TextBox("Code")
        self.text.setTabStopDistance(29)
        self.copy = copy_button(self.code, kind="link")
        heading = row((self.language, 1), self.copy)
        card = frame(column(heading, self.text, spacing=2, margins=(12, 5, 8, 10)), "inset")
        self.setLayout(row(card))

    def code(self) -> str:
        # `toPlainText` would turn no-break spaces into plain ones.
        return self.document().toRawText().replace("\u2029", "\n")

    def document(self) -> QTextDocument:
        return self.text.document()

    def cut_from(self, position: int) -> None:
        self.text.cut_from(position)

    def write(self, part: Code) -> None:
        cursor = self.text.end()
        if part.continues:
            cursor.insertText("\n")
        else:
            self.language.show_text(part.language[:40] or "text")
            self.setContentsMargins(min(part.depth, 8) * INDENT, 0, 0, 0)
        name = theme.current().name
        tokens = _lexer(part.language.lower()).get_tokens(part.text + "\n")
        runs = groupby(tokens, key=lambda token: _colour(token[0], name))
        left = len(part.text)  # Lexers want a last line break, which is not shown.
        for colour, run in runs:
            text = "".join(value for _, value in run)[:left]
            cursor.insertText(text, _look(colour, name))
            left -= len(text)


@lru_cache(64)
def _lexer(language: str) -> Lexer:
    try:
        return get_lexer_by_name(language or "text", stripnl=False)
    except ClassNotFound:
        return TextLexer(stripnl=False)


@cache
def _colour(kind: _TokenType, name: ThemeName) -> str | None:
    style = get_style_by_name(_STYLES[name])
    while not style.styles_token(kind) and kind.parent:
        kind = kind.parent
    return style.style_for_token(kind)["color"]


@cache
def _look(colour: str | None, name: ThemeName) -> QTextCharFormat:
    characters = look("code")
    if colour:
        characters.setForeground(QColor(f"#{colour}"))
    return characters
