"""Rows, columns and surfaces, so that a layout reads like its picture."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

from PySide6.QtCore import Qt
from PySide6.QtWidgets import (
    QBoxLayout,
    QFrame,
    QGridLayout,
    QHBoxLayout,
    QLayout,
    QScrollArea,
    QStackedLayout,
    QVBoxLayout,
    QWidget,
)

from numadeck_gui.widgets.text import CENTRE, Label

STRETCH = None
# A pair gives an item its share of the spare room, and a number is a gap in pixels.
Item = QWidget | QLayout | tuple[QWidget | QLayout, int] | int | None
Margins = tuple[int, int, int, int]
_FLUSH = (0, 0, 0, 0)


def row(*items: Item, spacing: int = 8, margins: Margins = _FLUSH) -> QBoxLayout:
    return _fill(QHBoxLayout(), items, spacing, margins)


def column(*items: Item, spacing: int = 8, margins: Margins = _FLUSH) -> QBoxLayout:
    return _fill(QVBoxLayout(), items, spacing, margins)


def _fill(box: QBoxLayout, items: tuple[Item, ...], spacing: int, margins: Margins) -> QBoxLayout:
    box.setSpacing(spacing)
    box.setContentsMargins(*margins)
    for item in items:
        part, share = item if isinstance(item, tuple) else (item, 0)
        if part is STRETCH:
            box.addStretch(1)
        elif isinstance(part, int):
            box.addSpacing(part)
        elif isinstance(part, QWidget):
            box.addWidget(part, share)
        else:
            box.addLayout(part, share)
    return box


def grid(widgets: Iterable[QWidget], columns: int) -> QGridLayout:
    result = QGridLayout()
    result.setSpacing(8)
    for at, widget in enumerate(widgets):
        result.addWidget(widget, *divmod(at, columns))
        result.setColumnStretch(at % columns, 1)
    return result


def stack(*pages: QWidget) -> QStackedLayout:
    """Shows one page at a time, and the first to begin with."""
    result = QStackedLayout()
    for page in pages:
        # Until the layout has a parent, it would show its first page as a window of its own.
        page.setAttribute(Qt.WidgetAttribute.WA_DontShowOnScreen)
        result.addWidget(page)
        page.setAttribute(Qt.WidgetAttribute.WA_DontShowOnScreen, False)
    return result


def frame(layout: QLayout, name: str = "") -> QFrame:
    """A widget around a layout. The style sheet knows "card" and "inset" among other names."""
    result = QFrame()
    result.setObjectName(name)
    result.setLayout(layout)
    return result


def rule() -> QFrame:
    line = QFrame()
    line.setObjectName("rule")
    line.setFixedHeight(1)
    return line


def scrolled(layout: QLayout, name: str = "") -> QScrollArea:
    """With a name it is a tab stop, for a page that has no control to scroll it by."""
    area = QScrollArea()
    area.setWidgetResizable(True)
    area.setAccessibleName(name)
    area.setObjectName("stop" if name else "")
    area.setFocusPolicy(Qt.FocusPolicy.TabFocus if name else Qt.FocusPolicy.NoFocus)
    area.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
    area.setWidget(frame(layout, "page"))
    return area


def clear(layout: QLayout) -> None:
    """Delete the widgets of a layout."""
    while (item := layout.takeAt(0)) is not None:
        if (widget := item.widget()) is not None:
            widget.hide()
            widget.deleteLater()


def tab_in_reading_order(view: QWidget, layout: QLayout | None = None) -> None:
    """Qt goes by the order of making, and puts late widgets at the end of the window's order."""
    policy = view.focusPolicy()
    view.setFocusPolicy(Qt.FocusPolicy.TabFocus)  # Only a tab stop can anchor others.
    for first, second in pairwise((view, *_tab_stops(layout or view.layout()))):
        QWidget.setTabOrder(first, second)
    view.setFocusPolicy(policy)


def _tab_stops(layout: QLayout | None) -> Iterator[QWidget]:
    for item in filter(None, map(layout.itemAt, range(layout.count())) if layout else ()):
        widget = item.widget()
        if widget and widget.focusPolicy() & Qt.FocusPolicy.TabFocus:
            yield widget
        elif isinstance(widget, QScrollArea) and (page := widget.widget()):
            yield from _tab_stops(page.layout())
        else:
            yield from _tab_stops(widget.layout() if widget else item.layout())


class EmptyState(QWidget):
    """Says what will appear here, and how to make it appear."""

    def __init__(self, title: str = "", hint: str = "", *extras: Item) -> None:
        super().__init__()
        self.title = Label(title, "title")
        self.hint = Label(hint, tone="muted", wrap=True)
        for label in (self.title, self.hint):
            label.setAlignment(CENTRE)
        margins = (24, 0, 24, 0)
        self.setLayout(column(STRETCH, self.title, self.hint, 6, *extras, STRETCH, margins=margins))

    def show_text(self, title: str, hint: str) -> None:
        self.title.setText(title)
        self.hint.setText(hint)
