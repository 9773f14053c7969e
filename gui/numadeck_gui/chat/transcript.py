"""The latest turns of the conversation, drawn a few milliseconds at a time."""

import time
from collections.abc import Callable

from PySide6.QtCore import QEvent, Qt
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QScrollArea

from numadeck.records.conversation import Turn
from numadeck_gui.chat.dialogue import Dialogue
from numadeck_gui.chat.token_view import Shading
from numadeck_gui.chat.turn_view import TurnView
from numadeck_gui.formatting import counted
from numadeck_gui.model.conversation import name_and_formats
from numadeck_gui.model.state import State
from numadeck_gui.shell import theme
from numadeck_gui.timers import single_shot
from numadeck_gui.widgets.controls import Button
from numadeck_gui.widgets.layout import STRETCH, column, frame, row, tab_in_reading_order

_PAGE_TURNS = 8
_SLICE_S = 0.008


class Transcript(QScrollArea):
    def __init__(
        self,
        dialogue: Dialogue,
        state: State,
        obstacle: Callable[[], str],
        edit: Callable[[Turn], object],
    ) -> None:
        self.views: list[TurnView] = []  # Of the last turns.
        self._theme = theme.current()
        super().__init__()
        self._dialogue, self._state, self._obstacle, self._edit = dialogue, state, obstacle, edit
        self._shading: Shading | None = None
        self._path: list[Turn] = []
        self._first = 0  # The first turn that is to have a view.
        self._from_bottom: int | None = 0  # What the scroll bar holds on to as the page grows.
        self._wants_tab_order = False
        self.setAccessibleName("Conversation")
        self.setObjectName("stop")
        self.setWidgetResizable(True)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        # Its coming and going would change the width, and lay out all the text again.
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOn)
        self.earlier = Button("", self.show_earlier, kind="link")
        self._column = column(spacing=14)
        parts = row(STRETCH, self.earlier, STRETCH), self._column, STRETCH
        self._page = column(*parts, spacing=4, margins=(8, 4, 8, 4))
        self.setWidget(frame(self._page, "paper"))
        self._pump = single_shot(self, 0, self._draw_some)
        bar = self.verticalScrollBar()
        bar.setEnabled(False)
        bar.rangeChanged.connect(self._hold_place)
        bar.valueChanged.connect(self._note_place)
        bar.actionTriggered.connect(self._reach_top)
        dialogue.grew.connect(self._draw_some)
        dialogue.opened.connect(self._restart)

    @property
    def is_drawing(self) -> bool:
        return self._pump.isActive()

    def shade(self, shading: Shading | None) -> None:
        self._shading = shading
        self._redraw()

    def follow(self) -> None:
        self._from_bottom = 0
        self.verticalScrollBar().setValue(self.verticalScrollBar().maximum())

    def show_earlier(self) -> None:
        bar = self.verticalScrollBar()
        self._from_bottom = bar.maximum() - bar.value() or None
        self._first = max(self._first - _PAGE_TURNS, 0)
        self.refresh()

    def refresh(self) -> None:
        """Keeps the views that still hold. The others come as time allows."""
        start, before, self._path = self._start(), self._path, self._dialogue.conversation.path()
        pairs = zip(self.views, self._path[start:], strict=False)
        kept = next((at for at, (view, turn) in enumerate(pairs) if turn not in view.turns), None)
        self._drop(max(len(self._path) - start, 0) if kept is None else kept, len(self.views))
        if len(self._path) - start - len(self.views) > 2 or not self.views:
            self._drop(0, len(self.views))
            if self._path != before:
                self._first = max(len(self._path) - _PAGE_TURNS, 0)
        else:
            for turn in self._path[start + len(self.views) :]:
                self._add(turn, len(self.views))
            if self._from_bottom == 0 and len(self.views) > 2 * _PAGE_TURNS:
                self._drop(0, len(self.views) - _PAGE_TURNS)
                self._first = self._start()
        for at, view in enumerate(self.views, self._start()):
            self._refresh_view(view, at)
        self.earlier.setVisible(self._first > 0)
        self.earlier.relabel(f"Show {counted(self._first, 'earlier turn')}")
        self._pump.start()

    def showEvent(self, event: QShowEvent) -> None:
        self._pump.start()

    def changeEvent(self, event: QEvent) -> None:
        super().changeEvent(event)
        if event.type() == QEvent.Type.StyleChange and self._theme is not theme.current():
            self._theme = theme.current()
            if self.views:
                self._redraw()

    def _start(self) -> int:
        return len(self._path) - len(self.views)

    def _restart(self) -> None:
        self._drop(0, len(self.views))
        self._path, self._from_bottom = [], 0

    def _redraw(self) -> None:
        bar = self.verticalScrollBar()
        self._from_bottom = bar.maximum() - bar.value()
        self._drop(0, len(self.views))
        self._pump.start()

    def _add(self, turn: Turn, place: int) -> TurnView:
        both = (turn.id, turn.rival)
        turns = [each for each in self._dialogue.conversation.turns if each.id in both]
        self.views.insert(place, view := TurnView(self._dialogue, turns, self._shading, self._edit))
        self._column.insertWidget(place, view)
        self._wants_tab_order = True
        return view

    def _drop(self, first: int, end: int) -> None:
        for view in self.views[first:end]:
            if view.isAncestorOf(self.focusWidget() or self):
                self.setFocus()
            self._column.removeWidget(view)
            view.hide()
            view.deleteLater()
        del self.views[first:end]

    def _refresh_view(self, view: TurnView, at: int) -> None:
        turn, model = self._path[at], self._state.model
        against = "Only the last reply can be continued." if at + 1 < len(self._path) else ""
        loaded = name_and_formats(model) if model else None
        is_first_read = 0 < at == self._dialogue.conversation.left_out
        view.refresh(turn, self._obstacle(), against, loaded, is_first_read)

    def _draw_some(self) -> None:
        if not self.isVisible():
            return
        deadline = time.perf_counter() + _SLICE_S
        while any(view.advance() for view in reversed(self.views)) or self._add_earlier():
            if time.perf_counter() > deadline:
                self._pump.start()
                return
        if self._wants_tab_order or self._dialogue.running is None:
            self._wants_tab_order = False
            tab_in_reading_order(self, self._page)

    def _add_earlier(self) -> bool:
        if (at := self._start() - 1) >= self._first:
            self._refresh_view(self._add(self._path[at], 0), at)
        return at >= self._first

    def _hold_place(self, _lowest: int, highest: int) -> None:
        self.verticalScrollBar().setEnabled(highest > 0)
        if (wanted := self._from_bottom) is not None:
            self.verticalScrollBar().setValue(highest - wanted)
            self._from_bottom = wanted

    def _note_place(self, value: int) -> None:
        if not (self._from_bottom and self.is_drawing):
            self._from_bottom = 0 if value >= self.verticalScrollBar().maximum() - 4 else None

    def _reach_top(self) -> None:
        if self.verticalScrollBar().sliderPosition() == 0 and self._first and not self.is_drawing:
            self.show_earlier()
