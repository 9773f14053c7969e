"""Drives an engine process. Imports no Qt, no torch and no native code."""

import itertools
import queue
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Self

import msgspec

from numadeck.errors import CancelledError, EngineError, NumadeckError, SettingsError
from numadeck.protocol.commands import Cancel, Command, Query
from numadeck.protocol.events import EngineEnded, Event, Failed, Result
from numadeck.protocol.link import Explain, Link
from numadeck.protocol.wire import encode_frame

# -P keeps a stray numadeck folder in the working directory from being imported.
LOCAL_ENGINE = (sys.executable, "-P", "-m", "numadeck.service")


class EngineClient:
    """Sends commands from any thread without waiting; one thread reads the events.

    Every command gets exactly one `Result`, even when the engine dies. The engine starts with the
    first command, and again with the first one after it has ended. With `patience_s`, the engine
    ends by itself once it has not heard from this client for so long.
    """

    def __init__(
        self,
        command_line: Sequence[str] = LOCAL_ENGINE,
        *,
        cancel_grace_s: float = 0.4,
        patience_s: float | None = None,
        explain: Explain | None = None,
    ) -> None:
        self._command_line = tuple(command_line)
        self._cancel_grace_s = cancel_grace_s
        self._patience_s = patience_s
        self._explain = explain
        self._ids = itertools.count(1)
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._link: Link | None = None
        self._pending: dict[int, Command] = {}
        self._cancelled: set[int] = set()
        self._is_ending_to_cancel = False
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def pid(self) -> int | None:
        """The process that was started, while it runs."""
        link = self._link
        return link.pid if link else None

    def new_id(self) -> int:
        """An id for a command whose sender must know it before `send`."""
        return next(self._ids)

    def start(self) -> None:
        """Start the engine unless it runs. `Ready` or `EngineEnded` follows."""
        with self._lock:
            self._running_link()

    def send(self, command: Command) -> int:
        """Queue a command and return its id, which every event about it carries."""
        if command.id == 0:
            command = msgspec.structs.replace(command, id=self.new_id())
        try:
            frame = encode_frame(command)
        except (UnicodeEncodeError, OverflowError) as error:
            problem = SettingsError(f"A value cannot be sent: {error}.", "Correct it and retry.")
            self._events.put(Failed.from_error(problem, command.id))
            return command.id
        with self._lock:
            link = self._running_link()
            self._pending[command.id] = command
            link.write(frame)
        return command.id

    def cancel(self, command_id: int | None = None) -> None:
        """Stop one command, or all but the queries. Work that does not stop ends the engine."""
        with self._lock:
            work = {id for id, command in self._pending.items() if not isinstance(command, Query)}
            targets = work if command_id is None else {command_id} & self._pending.keys()
            # Latest first, so that nothing queued starts when the running command stops.
            for target in sorted(targets - self._cancelled, reverse=True):
                self._cancelled.add(target)
                self._running_link().write(encode_frame(Cancel(target)))
                if target in work:
                    timer = threading.Timer(self._cancel_grace_s, self._enforce_cancel, (target,))
                    timer.daemon = True
                    timer.start()

    def end_engine(self) -> None:
        """Kill it, cancelling every command, and wait: the next command starts a fresh one."""
        with self._lock:
            if (link := self._link) is None:
                return
            self._cancelled.update(self._pending)
            self._is_ending_to_cancel = True
            link.kill()
        link.join()

    def next_event(self, timeout: float | None = None) -> Event | None:
        """Wait for an event. None means that the time ran out, or that the client is closed."""
        try:
            event = self._events.get(timeout=timeout)
        except queue.Empty:
            return None
        if event is None:
            self._events.put(None)
        return event

    def call(self, command: Command, on_event: Callable[[Event], None] | None = None) -> Result:
        """Send a command and read events until its result. A failure is raised."""
        command_id = self.send(command)
        while (event := self.next_event()) is not None:
            if isinstance(event, Result) and event.id == command_id:
                if isinstance(event, Failed):
                    raise event.to_error()
                return event
            if on_event:
                on_event(event)
        raise _closed()

    def hang_up(self) -> None:
        """The start of `close`, which does not wait."""
        with self._lock:
            self._is_closed = True
            if self._link:
                self._link.hang_up()

    def close(self, grace_s: float = 1.0) -> None:
        """Cancel everything, end the engine and wait for it. Closing twice is harmless."""
        self.hang_up()
        if link := self._link:
            link.join(grace_s)
            link.kill()
            link.join()
        self._events.put(None)

    def _running_link(self) -> Link:
        if self._is_closed:
            raise _closed()
        if self._link is None:
            self._link = Link(
                self._command_line, self._on_event, self._on_end, self._patience_s, self._explain
            )
        return self._link

    def _enforce_cancel(self, command_id: int) -> None:
        with self._lock:
            if self._link and command_id in self._pending:
                self._is_ending_to_cancel = True
                self._link.kill()

    def _on_event(self, event: Event) -> None:
        with self._lock:
            if isinstance(event, Result):
                self._pending.pop(event.id, None)
                self._cancelled.discard(event.id)
            self._events.put(event)

    def _on_end(self, error: EngineError) -> None:
        with self._lock:
            if self._is_ending_to_cancel:
                error = EngineError(
                    "The engine was ended to cancel work that could not be interrupted.",
                    "Load the model again to go on.",
                )
            for command_id in self._pending:
                is_cancelled = self._is_closed or command_id in self._cancelled
                reason: NumadeckError = CancelledError() if is_cancelled else error
                self._events.put(Failed.from_error(reason, command_id))
            if not self._is_closed:
                ended = EngineEnded(error.cause, error.remedy, self._is_ending_to_cancel)
                self._events.put(ended)
            self._link = None
            self._pending.clear()
            self._cancelled.clear()
            self._is_ending_to_cancel = False


def _closed() -> EngineError:
    return EngineError("The connection to the engine has been closed.")
