"""Markdown gives the same parts however it arrives, and none of it is markup for Qt."""

import pytest
from PySide6.QtCore import QObject, Qt, QUrl, Slot
from PySide6.QtGui import QDesktopServices
from PySide6.QtWidgets import QApplication

from numadeck_gui.chat.code_card import CodeCard
from numadeck_gui.chat.markdown_view import MarkdownView
from numadeck_gui.model.growing_markdown import GrowingMarkdown
from numadeck_gui.model.markdown import PARSER, Code, Paragraph, Table, parts_of

CODE = 'def total(rows):\n\n\treturn "<b>\u00a0" + 1'
SAMPLE = f"""# Title
Some **bold** and `code`.
Setext
---

1. One
1. Two
   - inner

   ```sh
   ls
   ```
1. Three

| A | B |
|---|--:|
| 1 | 2 |

> Quoted

```python
{CODE}
```
The end."""


def grown(text, step):
    markdown = GrowingMarkdown()
    for at in range(0, len(text), step):
        markdown.add(text[at : at + step])
    return markdown.parts


def drawn(qtbot, text, step=None):
    qtbot.addWidget(view := MarkdownView())
    view.resize(600, 100)
    view.show()
    for end in range(step or len(text), len(text) + (step or 1), step or 1):
        while view.advance(text[:end]):
            pass
    QApplication.processEvents()
    return view


def shape(part):
    if isinstance(part, Paragraph):
        return part.marker, part.depth, part.heading, "".join(span.text for span in part.spans)
    return part


@pytest.mark.parametrize("step", [1, 2, 3, 7, 50])
def test_pieces_give_what_the_whole_text_gives(step, qtbot):
    whole = list(parts_of(PARSER.parse(SAMPLE)))
    assert grown(SAMPLE, step) == whole
    assert [part.marker for part in whole if getattr(part, "marker", "")] == ["1.", "2.", "◦", "3."]
    assert drawn(qtbot, SAMPLE, step).plain_text() == drawn(qtbot, SAMPLE).plain_text()


@pytest.mark.parametrize("step", [97, 1200])
def test_long_blocks_are_cut_without_losing_anything(step):
    lines = [f"value_{at} = {at}" for at in range(900)]
    code = grown("```py\n" + "\n".join(lines) + "\n```\nAfter", step)
    assert len(code) > 4
    assert "\n".join(part.text for part in code[:-1]) == "\n".join(lines)
    assert [part.continues for part in code[:-1]] == [False] + [True] * (len(code) - 2)
    assert shape(code[-1])[-1] == "After"

    items = grown("".join(f"1. {line}\n" for line in lines), step)
    assert [shape(part) for part in items] == [
        (f"{at + 1}.", 1, 0, line) for at, line in enumerate(lines)
    ]

    tables = grown("| A |\n|---|\n" + "".join(f"| {line} |\n" for line in lines), step)
    assert {type(part) for part in tables} == {Table}
    assert [row[0][0].text for part in tables for row in part.rows[1:]] == lines

    words = grown(" ".join(lines), step)
    assert len(words) > 4
    assert " ".join(shape(part)[-1] for part in words) == " ".join(lines)
    assert not any(isinstance(part, Code) for part in words)


def test_code_has_colours_a_fixed_font_and_is_copied_exactly(qtbot):
    view = drawn(qtbot, SAMPLE, 5)
    card = [box for box in view.boxes if isinstance(box, CodeCard)][-1]
    qtbot.mouseClick(card.copy, Qt.MouseButton.LeftButton)
    assert QApplication.clipboard().text() == CODE
    runs = card.document().lastBlock().textFormats()
    looks = [each.format for each in runs]
    assert len({look.foreground().color().name() for look in looks}) >= 3
    assert {look.font().styleHint() for look in looks} == {looks[0].font().StyleHint.Monospace}


def test_html_stays_text_and_only_web_links_open_on_a_click(qtbot):
    class Browser(QObject):
        @Slot(QUrl)
        def open(self, address):
            opened.append(address.toString())

    raw = '<img src="http://127.0.0.1/x.png"> <b>not bold</b>'
    text = "[bank](http://127.0.0.1/real) [file](file:///x) [s](ssh://x) ![cat](c.png)"
    view = drawn(qtbot, f"{text}\n\n{raw}")
    [box], opened, browser = view.boxes, [], Browser()
    assert raw in box.toPlainText()
    assert "bank (http://127.0.0.1/real)" in box.toPlainText()
    assert "[Image: cat] (c.png)" in box.toPlainText()
    formats = box.document().allFormats()
    assert not any(each.isImageFormat() for each in formats)
    links = {each.toCharFormat().anchorHref() for each in formats}
    assert links == {"", "http://127.0.0.1/real", "http://127.0.0.1/x.png"}
    QDesktopServices.setUrlHandler("http", browser, "open")
    try:
        cursor = box.textCursor()
        cursor.setPosition(2)
        qtbot.mouseMove(box.viewport(), box.cursorRect(cursor).center())
        assert opened == []
        qtbot.mouseClick(
            box.viewport(), Qt.MouseButton.LeftButton, pos=box.cursorRect(cursor).center()
        )
    finally:
        QDesktopServices.unsetUrlHandler("http")
    assert opened == ["http://127.0.0.1/real"]
