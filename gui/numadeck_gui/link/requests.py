"""Routes the engine's events back to whoever asked, and follows the work in progress."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
from PySide6.QtCore import QObject, Qt, Signal

from numadeck.errors import CancelledError
from numadeck.protocol.commands import Command, Query
from numadeck.protocol.events import Event, Failed, Progress, Result, Text
from numadeck.protocol.remote import Remote
from numadeck_gui.link.worker import Worker
from numadeck_gui.timers import single_shot

_STEADY_AFTER_S = 0.3
_SILENCE_MS = 5000  # Even an idle engine sends a sample every second.


@dataclass
class Request:
    on_result: Callable[[Any], None]
    on_failure: Callable[[Failed], None]
    on_event: Callable[[Event], None] | None = None
    title: str = ""  # Work with a title shows in the footer and can be cancelled.
    progress: Progress | None = None
    per_second: float | None = None
    _stage_start: tuple[float, int] = field(default=(0.0, 0), repr=False)

    def advance(self, progress: Progress, now: float) -> None:
        if self.progress is None or self.progress.stage != progress.stage:
            self._stage_start, self.per_second = (now, progress.done), None
        elif (elapsed := now - self._stage_start[0]) > _STEADY_AFTER_S:
            self.per_second = (progress.done - self._stage_start[1]) / elapsed
        self.progress = progress


def was_cancelled(failure: Failed) -> bool:
    return failure.kind == "CancelledError"


class Requests(QObject):
    """Every callback runs on the window's thread, and every request gets exactly one ending."""

    noticed = Signal(object)  # Every event that is not a result.
    work_changed = Signal()
    progressed = Signal()
    silence_changed = Signal(bool)

    def __init__(self, remote: Remote | None, parent: QObject) -> None:
        super().__init__(parent)
        self._open: dict[int, Request] = {}
        self._is_closing = False
        self._workers: list[Worker] = []
        self._is_silent = False
        self._silence = single_shot(self, _SILENCE_MS, self._note_silence)
        self.worker = self.start_worker(remote)

    @property
    def is_idle(self) -> bool:
        return not self._open

    @property
    def work(self) -> Request | None:
        """The titled request that the engine is working on."""
        return next((request for request in self._open.values() if request.title), None)

    def send(self, command: Command, request: Request) -> int:
        number = self.worker.client.new_id()
        self._open[number] = request
        self.worker.send(msgspec.structs.replace(command, id=number))
        if not self._silence.isActive():
            self._silence.start()  # The engine may only now be starting.
        if request.title:
            self.work_changed.emit()
        return number

    def ask(self, query: Query, then: Callable[[Any], None]) -> None:
        """In the background: `then` also gets a failure, which is not logged."""
        self.send(query, Request(then, then))

    def cancel(self, number: int | None = None) -> None:
        """Stop one request, or all work."""
        self.worker.cancel(number)

    def end_engine(self) -> None:
        """Cancels what is open. Later requests go to a fresh engine."""
        self.worker.call(self.worker.client.end_engine)

    def start_worker(
        self, remote: Remote | None, listen: Callable[[Worker, list[Event]], None] | None = None
    ) -> Worker:
        """Only `listen` hears from it, until it is adopted."""
        worker = Worker(remote)
        self._workers = [*(each for each in self._workers if not each.isFinished()), worker]
        for slot in filter(None, (self._deliver, listen)):
            worker.delivered.connect(slot, Qt.ConnectionType.QueuedConnection)
        worker.start()
        return worker

    def adopt(self, worker: Worker) -> None:
        """End the present engine, cancelling its requests, and use this one from now on."""
        while self._open:
            self._finish(Failed.from_error(CancelledError(), next(iter(self._open))))
        self.worker.stop()
        self.worker = worker
        self._silence.start()
        self._set_silent(False)

    def close(self) -> None:
        self._is_closing = True
        self._silence.stop()
        for worker in self._workers:
            worker.stop()

    def join(self) -> None:
        """After `close`, wait until every engine has ended."""
        for worker in self._workers:
            worker.wait()

    def _deliver(self, worker: Worker, events: list[Event]) -> None:
        if self._is_closing or worker is not self.worker:
            return
        self._silence.start()
        self._set_silent(False)
        for event in _merged(events):
            if isinstance(event, Result):
                self._finish(event)
                continue
            self.noticed.emit(event)
            if request := self._open.get(event.id):
                if isinstance(event, Progress):
                    request.advance(event, time.monotonic())
                    self.progressed.emit()
                if request.on_event:
                    request.on_event(event)

    def _note_silence(self) -> None:
        self._set_silent(self.worker.client.pid is not None)  # An ended one has nothing to say.

    def _set_silent(self, is_silent: bool) -> None:
        if is_silent != self._is_silent:
            self._is_silent = is_silent
            self.silence_changed.emit(is_silent)

    def _finish(self, result: Result) -> None:
        if request := self._open.pop(result.id, None):
            if isinstance(result, Failed):
                request.on_failure(result)
            else:
                request.on_result(result)
            if request.title:
                self.work_changed.emit()


def _merged(events: list[Event]) -> list[Event]:
    """Join neighbouring pieces of one reply, because each piece lays its paragraph out again."""
    merged: list[Event] = []
    for event in events:
        last = merged[-1] if merged else None
        if (
            isinstance(event, Text)
            and isinstance(last, Text)
            and (last.id, last.lane) == (event.id, event.lane)
        ):
            merged[-1] = last.joined(event)
        else:
            merged.append(event)
    return merged
