"""Bounds the requests that the server has taken on, and gives each a thread to wait on."""

import threading
from collections.abc import Callable, Iterable

from numadeck.http.failures import ApiError
from numadeck.monitor import Monitor
from numadeck.runtime.runner import Runner


class Admission:
    """The scheduler decides which requests run. For the event loop; any thread may count."""

    def __init__(self, queue: int) -> None:
        self._queue = queue
        self._admitted: set[Monitor] = set()

    def enter(self, monitor: Monitor, runners: Iterable[Runner], work: Callable[[], None]) -> None:
        if len(self._admitted) >= (sum(each.parallel for each in runners) or 1) + self._queue:
            raise _busy(f"The model is busy and its queue of {self._queue} is full.")
        try:
            threading.Thread(target=work, name="numadeck-request", daemon=True).start()
        except RuntimeError:
            raise _busy("The system refused a thread for one more request.") from None
        self._admitted.add(monitor)

    def leave(self, monitor: Monitor) -> None:
        """Free a request's place, and stop its work."""
        monitor.cancel()
        self._admitted.discard(monitor)

    def count(self, runners: Iterable[Runner]) -> tuple[int, int]:
        """How many requests are running, and how many waiting."""
        admitted = self._admitted.copy()
        running = admitted & {each.caller for runner in runners for each in runner.running}
        return len(running), len(admitted) - len(running)


def _busy(cause: str) -> ApiError:
    return ApiError(429, "queue_full", f"{cause} Retry shortly.")
