"""One command inside the engine: its monitor, and the events that it sends."""

import threading
import time
from collections.abc import Callable

import msgspec

from numadeck.monitor import Monitor, Unit
from numadeck.protocol.commands import Command
from numadeck.protocol.events import Event, Progress, Result, Text, Warned, WeightsLoaded

# Every event wakes the window, on a core that the model would like to have.
_COALESCE_S = 0.05


class Job(Monitor):
    """Gathers frequent notices into few events, and sends nothing after its one result."""

    def __init__(self, command: Command, send: Callable[[Event], None]) -> None:
        super().__init__()
        self.command = command
        self._send = send
        self._lock = threading.RLock()
        self._is_finished = False
        self._flushed_at = 0.0
        self._progress: Progress | None = None
        self._stage: str | None = None
        self._weights: list[str] = []
        self._texts: dict[int, Text] = {}  # By lane.

    def progress(self, stage: str, done: int, total: int, unit: Unit = "bytes") -> None:
        event = Progress(stage, done, total, unit)
        with self._lock:
            if stage != self._stage:
                self._stage = stage
                self.emit(event)
                return
            self._progress = event
            self._flush_if_due()

    def weight_loaded(self, name: str) -> None:
        with self._lock:
            self._weights.append(name)
            self._flush_if_due()

    def warn(self, message: str) -> None:
        self.emit(Warned(message))

    def text(self, text: str, tokens: int) -> None:
        self.say(Text(text, tokens))

    def say(self, text: Text) -> None:
        with self._lock:
            earlier = self._texts.get(text.lane)
            self._texts[text.lane] = earlier.joined(text) if earlier else text
            self._flush_if_due()

    def emit(self, event: Event) -> None:
        """Send an event now, after everything that was gathered."""
        with self._lock:
            self.flush()
            self._send_own(event)

    def finish(self, result: Result) -> None:
        with self._lock:
            self.emit(result)
            self._is_finished = True

    def flush(self) -> None:
        with self._lock:
            gathered: list[Event] = [self._progress] if self._progress else []
            if self._weights:
                gathered.append(WeightsLoaded(tuple(self._weights)))
            gathered += self._texts.values()
            self._progress, self._weights, self._texts = None, [], {}
            for event in gathered:
                self._send_own(event)
                self._flushed_at = time.monotonic()

    def _flush_if_due(self) -> None:
        if time.monotonic() - self._flushed_at >= _COALESCE_S:
            self.flush()

    def _send_own(self, event: Event) -> None:
        if not self._is_finished:
            self._send(msgspec.structs.replace(event, id=self.command.id))
