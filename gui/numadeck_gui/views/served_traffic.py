"""The server's counts, and its latest requests."""

import time
from collections import deque
from collections.abc import Iterable

from PySide6.QtCore import Qt
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QTabWidget, QWidget

from numadeck.protocol.server_report import ServedModel, ServedRequest, ServerStatus
from numadeck.units import format_bytes
from numadeck_gui.formatting import duration, joined, large_count
from numadeck_gui.shell.theme import Tone
from numadeck_gui.timers import single_shot
from numadeck_gui.views.cache_gauge import CacheGauge
from numadeck_gui.widgets.layout import EmptyState, column, frame, row, stack
from numadeck_gui.widgets.table import Figure, Row, Table
from numadeck_gui.widgets.text import Line

_HEADERS = ("Request", "At", "Tokens", "Took")
_MODEL_HEADERS = ("Model", "Format", "Memory")
_MOST_REQUESTS = 200
_REDRAW_MS = 500
_CLIENT_LEFT = 499


class _Count(QWidget):
    """A number under its caption, which takes `tone` once it is above zero."""

    def __init__(self, caption: str, hint: str, tone: Tone = "text") -> None:
        super().__init__()
        self._hint, self._tone = hint, tone
        self.figure = Line("–", "title")
        self.setLayout(column(Line(caption), self.figure, spacing=0))

    def show_count(self, count: int) -> None:
        text = f"{count:,}" if count < 10**4 else large_count(count)
        self.figure.show_text(text, self._tone if count else "text", self._hint)


class ServedTraffic(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self._requests: deque[ServedRequest] = deque(maxlen=_MOST_REQUESTS)
        self._shown: list[ServedRequest] = []
        self._redraw = single_shot(self, _REDRAW_MS, self._show_requests)
        self.served = _Count("Served", "Answered in full.")
        self.failed = _Count("Failed", "Invalid, broken off, or left by their client.", "warning")
        self.rejected = _Count("Rejected", "Turned away with 429: the queue was full.", "warning")
        self.running = _Count("Running", "Being answered now, in shared steps.")
        self.waiting = _Count("Waiting", "For a place in the steps, or for pages of the cache.")
        self.tokens = _Count("Tokens", "Generated for clients.")
        cells = self.served, self.failed, self.rejected, self.running, self.waiting, self.tokens
        self.table = Table("Served requests")
        self.table.setTextElideMode(Qt.TextElideMode.ElideRight)
        hint = "They are listed without their text. The charts show their speed."
        self._pages = stack(EmptyState("No requests yet", hint), self.table)
        self.cache = CacheGauge()
        counts = row(*((cell, 1) for cell in cells))
        figures = frame(column(counts, self.cache, spacing=3, margins=(12, 7, 12, 7)), "inset")
        self._models: tuple[ServedModel, ...] = ()
        self.models = Table("Loaded models")
        self.models.setTextElideMode(Qt.TextElideMode.ElideLeft)
        self.lists = QTabWidget(documentMode=True)
        self.lists.tabBar().setDrawBase(False)
        self.lists.tabBar().setAccessibleName("Requests or models")
        self.lists.addTab(frame(self._pages), "Requests")
        self.lists.addTab(self.models, "Models")
        self.setLayout(column(figures, (self.lists, 1), spacing=0))

    def show_status(self, status: ServerStatus) -> None:
        self.served.show_count(status.served)
        self.failed.show_count(status.failed)
        self.rejected.show_count(status.rejected)
        self.running.show_count(status.running)
        self.waiting.show_count(status.waiting)
        self.tokens.show_count(status.generated_tokens)
        self.cache.show_use(status.cache)
        if status.models != self._models:
            self._models = status.models
            self.lists.setTabText(
                1, f"Models ({len(status.models)})" if status.models else "Models"
            )
            self.models.show_rows(_MODEL_HEADERS, [_model_row(each) for each in status.models])

    def add(self, finished: Iterable[ServedRequest]) -> None:
        self._requests.extendleft(finished)
        if self.isVisible() and not self._redraw.isActive():
            self._redraw.start()

    def clear(self) -> None:
        self._requests.clear()
        self._show_requests()

    def showEvent(self, event: QShowEvent) -> None:
        self._show_requests()

    def _show_requests(self) -> None:
        at = self.table.selected()
        selected = None if at is None else self._shown[at]
        self._shown = list(self._requests)
        self._pages.setCurrentIndex(int(bool(self._shown)))
        self.table.show_rows(_HEADERS, [_row(request) for request in self._shown])
        if selected and selected in self._shown:
            self.table.select(self._shown.index(selected))


def _model_row(model: ServedModel) -> Row:
    return model.name, model.quant, Figure(model.peak_bytes, format_bytes(model.peak_bytes))


def _row(request: ServedRequest) -> Row:
    outcome = "client left" if request.status == _CLIENT_LEFT else str(request.status)
    tokens = f"{request.prompt_tokens:,} → {request.generated_tokens:,}"
    return (
        joined(outcome, request.error or request.route.removeprefix("/v1/")),
        Figure(request.time_s, time.strftime("%H:%M:%S", time.localtime(request.time_s))),
        Figure(request.generated_tokens, tokens if request.prompt_tokens else ""),
        Figure(request.seconds, duration(request.seconds)),
    )
