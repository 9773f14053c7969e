"""The HTTP server inside the engine process."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from numadeck.errors import SettingsError
from numadeck.monitor import Monitor
from numadeck.protocol.commands import StartServer
from numadeck.protocol.events import Event, RunRecorded, ServerChanged
from numadeck.protocol.server_report import ServerStatus
from numadeck.runtime.meter import Meter
from numadeck.runtime.models import Models

if TYPE_CHECKING:
    from numadeck.http.server import HttpServer


class Hosting:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._server: HttpServer | None = None
        self._reported: ServerStatus | None = None
        self._lock = threading.Lock()

    def start(self, command: StartServer, meter: Meter) -> None:
        from numadeck.http.server import HttpServer
        from numadeck.http.switchboard import Library

        with self._lock:
            if self._server:
                raise SettingsError(f"The server already runs at {self._server.url}.", "Stop it.")
            self._server = HttpServer(
                command.options, self._models, Library(command.settings, command.folders, meter)
            )
            self._server.start()

    def stop(self, send: Callable[[Event], None]) -> None:
        with self._lock:
            server, self._server, self._reported = self._server, None, None
            if server:
                server.stop()
                _record(server, send, now=True)
                server.switchboard.close()

    def status(self) -> ServerStatus | None:
        server = self._server
        return server.status() if server else None

    def report(self, send: Callable[[Event], None]) -> None:
        """Send what has changed. The lock keeps such news from following a stop's result."""
        if self._lock.acquire(blocking=False):
            try:
                if self._server:
                    finished, status = self._server.take_finished(), self._server.status()
                    if finished or status != self._reported:
                        self._reported = status
                        send(ServerChanged(status, finished))
                    _record(self._server, send, now=False)
            finally:
                self._lock.release()


def _record(server: "HttpServer", send: Callable[[Event], None], *, now: bool) -> None:
    server.periods.save(Monitor(), lambda run: send(RunRecorded(run)), now=now)
