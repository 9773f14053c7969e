"""The conversation as a document that only ever grows at its end."""

from collections import deque

from PySide6.QtCore import QEvent, QRectF, Qt
from PySide6.QtGui import (
    QPainter,
    QPaintEvent,
    QTextBlockFormat,
    QTextCharFormat,
    QTextCursor,
    QTextFormat,
)
from PySide6.QtWidgets import QTextEdit

from numadeck_gui.model.conversation import Turn
from numadeck_gui.shell import theme
from numadeck_gui.shell.theme import TextStyle, Tone

_IS_PROMPT = QTextFormat.Property.UserProperty + 1
_PAD = 12
_MOST_SHOWN = 20_000  # Characters of one prompt; laying out a whole book would stall the window.
_MOST_LINES = 3_000


class Transcript(QTextEdit):
    """Text goes in through a cursor, so nothing in it is read as markup."""

    def __init__(self) -> None:
        self._turns: deque[Turn] = deque(maxlen=_MOST_LINES // 3)
        super().__init__()
        self.setAccessibleName("Conversation")
        self.setReadOnly(True)
        self.setTabChangesFocus(True)
        self.setUndoRedoEnabled(False)
        self.document().setDocumentMargin(6)
        self.document().setMaximumBlockCount(_MOST_LINES)
        self._shown = 0  # Characters of the last reply.
        self._is_open = False
        self._follows = True
        bar = self.verticalScrollBar()
        bar.rangeChanged.connect(self._follow)
        bar.valueChanged.connect(self._note_position)

    def show_turns(self, turns: list[Turn]) -> None:
        """Catch up with the conversation, touching only what is new."""
        if self._turns and not any(turn is self._turns[-1] for turn in turns[-2:]):
            self._restart()
        if self._turns:
            self._continue(self._turns[-1])
        for turn in turns[-1:] if self._turns else turns[-_MOST_LINES // 3 :]:
            if not self._turns or turn is not self._turns[-1]:
                self._begin(turn)

    def changeEvent(self, event: QEvent) -> None:
        super().changeEvent(event)
        if event.type() == QEvent.Type.StyleChange and (turns := list(self._turns)):
            self._restart()
            self.show_turns(turns)

    def paintEvent(self, event: QPaintEvent) -> None:
        layout, offset = self.document().documentLayout(), self.verticalScrollBar().value()
        with QPainter(self.viewport()) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(Qt.PenStyle.NoPen)
            painter.setBrush(theme.blend(theme.current().tone("accent"), 0.13))
            block = self.cursorForPosition(event.rect().topLeft()).block()
            block = block.previous() if block.previous().isValid() else block
            while block.isValid():
                box = layout.blockBoundingRect(block).translated(0, -offset)
                if box.top() - _PAD > event.rect().bottom():
                    break
                if block.blockFormat().boolProperty(_IS_PROMPT):
                    lines = block.layout()
                    count = min(lines.lineCount(), 200)
                    width = max(lines.lineAt(at).naturalTextWidth() for at in range(count))
                    bubble = QRectF(6, box.top() - 7, width + 2 * _PAD, box.height() + 14)
                    painter.drawRoundedRect(bubble, 10, 10)
                block = block.next()
        super().paintEvent(event)

    def _restart(self) -> None:
        self.clear()
        self._turns.clear()

    def _begin(self, turn: Turn) -> None:
        self._follows = True
        prompt = turn.prompt[:_MOST_SHOWN].replace("\r\n", "\n").replace("\r", "\n")
        if len(turn.prompt) > _MOST_SHOWN:
            prompt += f"… ({len(turn.prompt) - _MOST_SHOWN:,} more characters were sent)"
        # Line separators keep a prompt in one block, and so in one bubble.
        self._add_block(top=24, is_prompt=True)
        self._write(prompt.replace("\n", "\u2028"), "reading", "text")
        self._add_block(top=17)
        self._turns.append(turn)
        self._shown, self._is_open = 0, True
        self._continue(turn)

    def _continue(self, turn: Turn) -> None:
        if not self._is_open:
            return
        first, *rest = turn.reply[self._shown :].split("\n")
        self._write(first, "reading", "text")
        for line in rest:
            self._add_block(top=0)
            self._write(line, "reading", "text")
        self._shown = len(turn.reply)
        if turn.footnote:
            self._is_open = False
            self._add_block(top=3)
            self._write(turn.footnote, "small", "muted")

    def _add_block(self, top: int, is_prompt: bool = False) -> None:
        block = QTextBlockFormat()
        block.setTopMargin(top)
        block.setLeftMargin(_PAD)
        block.setRightMargin(2 * _PAD)
        block.setProperty(_IS_PROMPT, is_prompt)
        block.setLineHeight(3, QTextBlockFormat.LineHeightTypes.LineDistanceHeight.value)
        if self.document().isEmpty():
            # Qt ignores the first block's top margin, which the bubble needs.
            root = self.document().rootFrame()
            margins = root.frameFormat()
            margins.setTopMargin(_PAD + 2)
            root.setFrameFormat(margins)
            self._end().setBlockFormat(block)
        else:
            self._end().insertBlock(block)

    def _write(self, text: str, style: TextStyle, tone: Tone) -> None:
        if text:
            characters = QTextCharFormat()
            characters.setFont(theme.font(style))
            characters.setForeground(theme.current().tone(tone))
            self._end().insertText(text, characters)

    def _end(self) -> QTextCursor:
        cursor = QTextCursor(self.document())
        cursor.movePosition(QTextCursor.MoveOperation.End)
        return cursor

    def _follow(self, _lowest: int, highest: int) -> None:
        if self._follows:
            self.verticalScrollBar().setValue(highest)

    def _note_position(self, value: int) -> None:
        self._follows = value >= self.verticalScrollBar().maximum() - 4
