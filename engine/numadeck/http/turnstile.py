"""Runs served requests one at a time, in order, and lets the engine's own work go first."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from numadeck.monitor import Monitor, RateMonitor

_POLL_S = 0.05


class Ticket(RateMonitor):
    """One request's place in the line. `work` is always called, unless the ticket is withdrawn."""

    def __init__(self, work: Callable[["Ticket"], None]) -> None:
        super().__init__()
        self.work = work


class Turnstile:
    """Whole requests take turns, since interleaved ones would evict each other's KV cache."""

    def __init__(self) -> None:
        self.running: Ticket | None = None
        self._waiting: deque[Ticket] = deque()
        self._changed = threading.Condition()
        self._holds = 0
        self._thread: threading.Thread | None = None

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def enter(self, ticket: Ticket, most_waiting: int) -> bool:
        """Join the line, unless it is full."""
        with self._changed:
            is_free = self.running is None and not self._holds
            if len(self._waiting) >= most_waiting + is_free:
                return False
            self._waiting.append(ticket)
            self._changed.notify_all()
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, daemon=True)
                self._thread.start()
        return True

    def withdraw(self, ticket: Ticket) -> None:
        """Free a waiting ticket's place, or stop its work."""
        ticket.cancel()
        with self._changed:
            if ticket in self._waiting:
                self._waiting.remove(ticket)

    def interrupt(self) -> None:
        """Stop the request that is running."""
        with self._changed:
            if self.running:
                self.running.cancel()

    @contextmanager
    def held(self, monitor: Monitor) -> Iterator[None]:
        """Go next, ahead of the line. The wait can be cancelled."""
        try:
            with self._changed:
                self._holds += 1
                while self.running:
                    monitor.check()
                    self._changed.wait(_POLL_S)
            yield
        finally:
            with self._changed:
                self._holds -= 1
                self._changed.notify_all()

    def _work(self) -> None:
        while True:
            with self._changed:
                self.running = None
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._waiting and not self._holds)
                self.running = self._waiting.popleft()
            self.running.work(self.running)
