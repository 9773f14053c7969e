"""The server's counts, and its latest requests."""

import time
from collections import deque
from collections.abc import Iterable

from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QStackedLayout, QWidget

from numadeck.service.server_report import ServedRequest, ServerStatus
from numadeck_gui.formatting import duration, joined, large_count
from numadeck_gui.session import single_shot
from numadeck_gui.widgets.layout import EmptyState, column, frame, row
from numadeck_gui.widgets.table import Figure, Row, Table
from numadeck_gui.widgets.text import Line

_COUNTS = {
    "served": ("Served", "Answered in full."),
    "failed": ("Failed", "Invalid, broken off, or left by their client."),
    "rejected": ("Rejected", "Turned away with 429, because the queue was full."),
    "running": ("Running", "Being answered now."),
    "waiting": ("Waiting", "In the queue."),
    "generated_tokens": ("Tokens", "Generated for clients."),
}
_HEADERS = ("Request", "At", "Tokens", "Took")
_MOST_REQUESTS = 200
_REDRAW_MS = 500
_CLIENT_LEFT = 499


class ServedTraffic(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self._requests: deque[ServedRequest] = deque(maxlen=_MOST_REQUESTS)
        self._redraw = single_shot(self, _REDRAW_MS, self._show_requests)
        self.counts = {name: Line("–", "title") for name in _COUNTS}
        cells = (
            (column(Line(caption), self.counts[name], spacing=0), 1)
            for name, (caption, _) in _COUNTS.items()
        )
        self.table = Table("Served requests")
        self._pages = QStackedLayout()
        hint = "They are listed without their text. The charts show their speed."
        self._pages.addWidget(EmptyState("No requests yet", hint))
        self._pages.addWidget(self.table)
        counts = frame(row(*cells, margins=(12, 7, 6, 7)), "inset")
        self.setLayout(column(counts, (self._pages, 1)))

    def show_status(self, status: ServerStatus) -> None:
        for name, line in self.counts.items():
            count = getattr(status, name)
            is_trouble = count and name in ("failed", "rejected")
            text = f"{count:,}" if count < 10**5 else large_count(count)
            line.show_text(text, "warning" if is_trouble else "text", _COUNTS[name][1])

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
        self._pages.setCurrentIndex(int(bool(self._requests)))
        self.table.show_rows(_HEADERS, [_row(request) for request in self._requests])


def _row(request: ServedRequest) -> Row:
    outcome = "client left" if request.status == _CLIENT_LEFT else str(request.status)
    tokens = f"{request.prompt_tokens:,} → {request.generated_tokens:,}"
    return (
        joined(outcome, request.error or request.route.removeprefix("/v1/")),
        Figure(request.time_s, time.strftime("%H:%M:%S", time.localtime(request.time_s))),
        Figure(request.generated_tokens, tokens if request.prompt_tokens else ""),
        Figure(request.seconds, duration(request.seconds)),
    )
