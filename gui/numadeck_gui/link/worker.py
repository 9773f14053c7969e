"""The thread that owns the engine's client, so that the window never waits for it."""

import queue
import threading
import time
from collections.abc import Callable
from functools import partial

from PySide6.QtCore import QThread, Signal

from numadeck.protocol.client import EngineClient
from numadeck.protocol.commands import Command
from numadeck.protocol.events import EngineEnded, Event, Result
from numadeck.protocol.remote import Remote, connect

# Every delivery costs a repaint, on a core that the model would like to have.
_DELIVERY_INTERVAL_S = 0.125
_URGENT = Result, EngineEnded


class Worker(QThread):
    """Sends commands in order, and delivers the engine's events in batches."""

    delivered = Signal(object, object)  # Itself, and events: Qt's own ints would wrap at 2 GiB.

    def __init__(self, remote: Remote | None) -> None:
        super().__init__()
        self.client = connect(remote) if remote else EngineClient()
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()

    def call(self, function: Callable[[], object]) -> None:
        """Run a function on this thread, after those that came before it."""
        self._calls.put(function)

    def send(self, command: Command) -> None:
        self.call(partial(self.client.send, command))

    def cancel(self, command_id: int | None = None) -> None:
        self.call(partial(self.client.cancel, command_id))

    def stop(self) -> None:
        """Cancel everything and end the engine. `finished` follows."""
        self._calls.put(None)

    def run(self) -> None:
        reader = threading.Thread(target=self._read, name="numadeck-events")
        reader.start()
        try:
            while call := self._calls.get():
                call()
        finally:
            self.client.close()
            reader.join()

    def _read(self) -> None:
        due = 0.0
        while first := self.client.next_event():
            batch: list[Event] = [first]
            while not isinstance(batch[-1], _URGENT) and (wait := due - time.monotonic()) > 0:
                if (event := self.client.next_event(wait)) is None:
                    break
                batch.append(event)
            self.delivered.emit(self, batch)
            due = time.monotonic() + _DELIVERY_INTERVAL_S
