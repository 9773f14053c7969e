"""Observes the first model's steps, for as long as a client shows them."""

import threading
import weakref
from contextlib import suppress

from numadeck.backends.backend import Backend
from numadeck.errors import EngineError
from numadeck.protocol.activity import Activity
from numadeck.runtime.models import Models
from numadeck.tuning.activity import LiveObserver


class Watcher:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._lock = threading.Lock()
        self._is_on, self._order = False, 0
        # Kept while the watch is off, so that the experts' counts run on.
        self._observers: weakref.WeakKeyDictionary[Backend, LiveObserver] = (
            weakref.WeakKeyDictionary()
        )

    def switch(self, order: int, is_on: bool) -> None:
        """Queries run side by side, so an older `order` can come last."""
        with self._lock:
            if order >= self._order:
                self._is_on, self._order = is_on, order
            self._follow()

    def take(self) -> Activity | None:
        with self._lock:
            observer = self._follow()
            return observer.take() if observer else None

    def _follow(self) -> LiveObserver | None:
        wanted = None
        with suppress(EngineError):  # It may be closing.
            if self._is_on and (runner := self._models.find()):
                backend = runner.backend
                if backend not in self._observers:
                    self._observers[backend] = LiveObserver(backend.plan, backend.program)
                wanted = self._observers[backend]
        for backend, observer in list(self._observers.items()):
            (backend.observers.add if observer is wanted else backend.observers.discard)(observer)
        return wanted
