"""Lets threads share one model."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_PATIENCE_S = 0.25


class Turns:
    """Gives one caller at a time the model, for one step.

    Nothing is held between a reply's steps, so an abandoned reply blocks nobody. But a reply that
    is still being read keeps its turn against other threads, which would evict its KV cache.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.RLock())
        self._holder: object = None
        self._thread = 0
        self._expires = 0.0

    @contextmanager
    def step(self, caller: object) -> Iterator[bool]:
        """Yields whether `caller` also took the step before, and so finds the cache as it was."""
        with self._changed:
            while (wait := self._wait_for(caller)) > 0:
                self._changed.wait(wait)
            is_continuing = self._holder is caller
            self._holder, self._thread = caller, threading.get_ident()
            try:
                yield is_continuing
            finally:
                self._expires = time.monotonic() + _PATIENCE_S

    @contextmanager
    def alone(self) -> Iterator[None]:
        """A whole turn, for work that returns only when it is done."""
        caller = object()
        try:
            with self.step(caller):
                yield
        finally:
            self.leave(caller)

    def leave(self, caller: object) -> None:
        """End `caller`'s turn early. Never waits, because the garbage collector may call it."""
        if self._holder is caller and self._changed.acquire(blocking=False):
            try:
                if self._holder is caller:
                    self._holder = None
                    self._changed.notify_all()
            finally:
                self._changed.release()

    def _wait_for(self, caller: object) -> float:
        if self._holder in (None, caller) or self._thread == threading.get_ident():
            return 0
        return self._expires - time.monotonic()
