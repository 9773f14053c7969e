"""Paragraphs, lists and tables."""

from functools import cache

from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import (
    QFont,
    QPainter,
    QPaintEvent,
    QTextBlockFormat,
    QTextCharFormat,
    QTextCursor,
    QTextFormat,
    QTextLength,
    QTextOption,
    QTextTableFormat,
)

from numadeck_gui.chat.text_box import TextBox, in_one_block, look
from numadeck_gui.model.markdown import Paragraph, Rule, Span, Spans, Table
from numadeck_gui.shell import theme
from numadeck_gui.shell.theme import Theme, Tone

INDENT = 26
GAP = 9
_QUOTE_INDENT = 13
_QUOTES = QTextFormat.Property.UserProperty + 1
_HEADING_SIZES = {1: 20, 2: 17, 3: 15}
_ALIGNMENTS = {"center": Qt.AlignmentFlag.AlignHCenter, "right": Qt.AlignmentFlag.AlignRight}


class Prose(TextBox):
    def __init__(self, tone: Tone) -> None:
        super().__init__("Text")
        self._tone, self._has_quotes = tone, False

    def write(self, part: Paragraph | Table | Rule) -> None:
        cursor = self.end()
        if isinstance(part, Table):
            self._write_table(cursor, part)
            return
        block = QTextBlockFormat()
        block.setTopMargin(GAP)
        if isinstance(part, Rule):
            whole = QTextLength(QTextLength.Type.PercentageLength, 100)
            block.setProperty(QTextFormat.Property.BlockTrailingHorizontalRulerWidth, whole)
            block.setBackground(theme.blend(theme.current().tone("muted"), 0.3))
            self._begin(cursor, block)
            cursor.insertText(" ", _sliver())
            return
        block.setTopMargin(16 if part.heading else 3 if part.is_tight else GAP)
        block.setLineHeight(3, QTextBlockFormat.LineHeightTypes.LineDistanceHeight.value)
        block.setLeftMargin(min(part.depth, 8) * INDENT + min(part.quotes, 8) * _QUOTE_INDENT)
        block.setProperty(_QUOTES, min(part.quotes, 8))
        self._has_quotes |= part.quotes > 0
        if part.marker:
            hanging = max(INDENT - 6, 9 * len(part.marker))
            block.setTextIndent(-hanging)
            block.setLeftMargin(block.leftMargin() + hanging - (INDENT - 6))
            block.setTabPositions([QTextOption.Tab(hanging, QTextOption.TabType.LeftTab)])
        self._begin(cursor, block)
        if part.marker:
            cursor.insertText(f"{part.marker}\t", look(tone="muted"))
        self._write_spans(cursor, part.spans, "muted" if part.quotes else self._tone, part.heading)

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        if not self._has_quotes:
            return
        layout, block = self.document().documentLayout(), self.document().begin()
        with QPainter(self.viewport()) as painter:
            while block.isValid():
                for level in range(block.blockFormat().intProperty(_QUOTES)):
                    box = layout.blockBoundingRect(block)
                    bar = QRectF(level * _QUOTE_INDENT, box.top(), 3, box.height())
                    painter.fillRect(bar, theme.current().strong_border)
                block = block.next()

    def _begin(self, cursor: QTextCursor, block: QTextBlockFormat) -> None:
        """Qt keeps an empty block at the start and after each table, which is used first."""
        if cursor.block().length() == 1:
            cursor.setBlockFormat(block)
        else:
            cursor.insertBlock(block)

    def _write_spans(self, cursor: QTextCursor, spans: Spans, tone: Tone, heading: int) -> None:
        for span in spans:
            characters = _look_of(span._replace(text="", link=""), tone, heading, theme.current())
            if span.link:
                characters = QTextCharFormat(characters)
                characters.setAnchor(True)
                characters.setAnchorHref(span.link)
                characters.setFontUnderline(True)
                characters.setForeground(theme.current().tone("accent"))
                self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
            cursor.insertText(in_one_block(span.text), characters)

    def _write_table(self, cursor: QTextCursor, part: Table) -> None:
        shape = QTextTableFormat()
        shape.setBorder(1)
        shape.setBorderStyle(QTextTableFormat.BorderStyle.BorderStyle_Solid)
        shape.setBorderCollapse(True)
        shape.setBorderBrush(theme.blend(theme.current().tone("muted"), 0.3))
        shape.setCellPadding(5)
        shape.setCellSpacing(0)
        shape.setTopMargin(GAP if cursor.position() else 0)
        shape.setBottomMargin(GAP)
        table = cursor.insertTable(len(part.rows), len(part.alignments), shape)
        for y, row in enumerate(part.rows):
            for x, (spans, alignment) in enumerate(zip(row, part.alignments, strict=True)):
                cell, block = table.cellAt(y, x), QTextBlockFormat()
                block.setAlignment(_ALIGNMENTS.get(alignment, Qt.AlignmentFlag.AlignLeft))
                block.setLeftMargin(4)
                block.setRightMargin(4)
                if y == 0:
                    fill = cell.format()
                    fill.setBackground(theme.blend(theme.current().tone("muted"), 0.1))
                    cell.setFormat(fill)
                inside = cell.firstCursorPosition()
                inside.setBlockFormat(block)
                self._write_spans(inside, spans, self._tone, heading=4 if y == 0 else 0)
        self.end().setBlockCharFormat(_sliver())


def _sliver() -> QTextCharFormat:
    characters = QTextCharFormat()
    characters.setProperty(QTextFormat.Property.FontPixelSize, 1)
    return characters


@cache
def _look_of(span: Span, tone: Tone, heading: int, colours: Theme) -> QTextCharFormat:
    characters = look("code" if span.is_code else "reading", "muted" if span.is_aside else tone)
    font = characters.font()
    font.setPixelSize(_HEADING_SIZES.get(heading, 13 if span.is_code or span.is_aside else 14))
    font.setWeight(QFont.Weight.DemiBold if span.is_bold or heading else QFont.Weight.Normal)
    font.setItalic(span.is_italic)
    font.setStrikeOut(span.is_struck)
    characters.setFont(font)
    if span.is_code:
        characters.setBackground(theme.blend(colours.tone("muted"), 0.16))
    return characters
