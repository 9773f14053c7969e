"""The thread that steps the models. Other threads only leave orders for it."""

import atexit
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue
from typing import Any

from numadeck.backends.batch import StopFlag
from numadeck.errors import CancelledError, DeviceError, EngineError
from numadeck.monitor import Monitor
from numadeck.runtime.batcher import Batcher
from numadeck.runtime.requests import Request

POLL_S = 0.1  # How often a waiting caller looks for a cancel.
_EXIT_S = 5.0


class Scheduler:
    """Models with work take steps in turn. The thread lives while there is a model."""

    def __init__(self) -> None:
        self._process = os.getpid()
        # Unlike a lock, this queue may be used by a finalizer that interrupts any thread.
        self._orders: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._stop = StopFlag()
        self._batchers: list[Batcher] = []
        self._holds: list[object] = []
        self._pinning = ExitStack()
        self._pinned_for: Batcher | None = None
        self._lifetime = threading.RLock()
        self._thread: threading.Thread | None = None

    def check_process(self) -> None:
        if self._process != os.getpid():
            raise EngineError(
                "The model was loaded before this process was forked; its threads stayed behind.",
                "Load it again in this process.",
            )

    def add(self, batcher: Batcher) -> None:
        with self._lifetime:
            if self._thread is None:
                thread = threading.Thread(target=self._work, name="numadeck-scheduler", daemon=True)
                try:
                    thread.start()
                except RuntimeError:
                    cause = "The system refused to start the threads."
                    raise DeviceError(cause, "Choose fewer threads.") from None
                self._thread = thread
            self._orders.put(lambda: self._batchers.append(batcher))

    def remove(self, batcher: Batcher, error: Exception, *, wait: bool = True) -> None:
        """End a model's requests with `error`. After waiting, its backend is no longer in use."""

        def order() -> None:
            if batcher in self._batchers:
                self._batchers.remove(batcher)
            self._pin_for(None)
            batcher.fail_all(error)

        if wait:
            self.call(order, Monitor())
        else:
            self._orders.put(order)

    def submit(self, batcher: Batcher, requests: Sequence[Request[Any]]) -> None:
        def order() -> None:
            for request in requests if batcher in self._batchers else ():
                batcher.seating.add(request)

        self._orders.put(order)

    def abandon(self, batcher: Batcher, requests: Sequence[Request[Any]]) -> None:
        """Never waits, because the garbage collector may call it."""
        for request in requests:
            request.is_abandoned = True
        stop = self._stop
        if batcher.is_wasted:
            stop.set()
        self._orders.put(batcher.seating.sweep)

    @contextmanager
    def held(self, monitor: Monitor) -> Iterator[None]:
        """No model takes a step meanwhile, so that a job has the machine to itself."""
        hold = object()
        try:
            self._holds.append(hold)
            self.call(lambda: self._pin_for(None), monitor)
            yield
        finally:
            self._holds.remove(hold)
            self._orders.put(lambda: None)

    def call(
        self, order: Callable[[], object], monitor: Monitor, timeout_s: float = float("inf")
    ) -> None:
        """Run `order` on the thread, which gives up its step for it."""
        done, thread = threading.Event(), self._thread
        self._orders.put(order)
        self._orders.put(done.set)
        self._stop.set()
        while thread and thread.is_alive() and timeout_s > 0 and not done.wait(POLL_S):
            monitor.check()
            timeout_s -= POLL_S

    def _work(self) -> None:
        while True:
            # A new flag before the orders are read: whoever set an older one has been heard.
            self._stop = stop = StopFlag()
            while not self._orders.empty():
                self._orders.get()()
            if self._step(stop):
                continue
            with self._lifetime:
                if not self._batchers and self._orders.empty():
                    self._thread = None
                    return
            self._orders.get()()

    def _step(self, stop: StopFlag) -> bool:
        batcher = next((each for each in self._batchers if each.has_work), None)
        if batcher is None or self._holds:
            return False
        self._batchers.remove(batcher)
        self._batchers.append(batcher)
        try:
            self._pin_for(batcher)
            batcher.step(stop)
        except Exception as error:  # Nobody may be left waiting for a thread that has died.
            batcher.fail_all(error)
        return True

    def _pin_for(self, batcher: Batcher | None) -> None:
        if batcher is not self._pinned_for:
            self._pinned_for = None
            self._pinning.close()
            if batcher:
                self._pinning.enter_context(batcher.backend.adopt_thread())
            self._pinned_for = batcher

    def end_work(self) -> None:
        def order() -> None:
            for batcher in self._batchers:
                batcher.fail_all(CancelledError())

        self.call(order, Monitor(), _EXIT_S)


_shared = Scheduler()


def shared_scheduler() -> Scheduler:
    """All of a process's models take turns, since they run on the same cores."""
    return _shared


def _start_afresh() -> None:
    global _shared
    _shared = Scheduler()


os.register_at_fork(after_in_child=_start_afresh)
# A step that returned to a finalizing interpreter would abort the process.
atexit.register(lambda: _shared.end_work())
