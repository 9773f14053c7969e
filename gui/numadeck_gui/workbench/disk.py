"""Files and the history, off the window's thread."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from PySide6.QtCore import QObject, Qt, Signal

from numadeck.errors import NumadeckError

_Value = TypeVar("_Value")


class Disk(QObject):
    """One job at a time, and not on the worker: a locked database must not delay a Cancel.

    Python finishes the jobs that are left before it exits, so quitting loses no save.
    """

    _finished = Signal(object, object, object)

    def __init__(self) -> None:
        super().__init__()
        self.pending = 0
        self._thread = ThreadPoolExecutor(1, "numadeck-disk")
        self._is_closed = False
        self._finished.connect(self._deliver, Qt.ConnectionType.QueuedConnection)

    def run(
        self,
        job: Callable[[], _Value],
        then: Callable[[_Value], object],
        on_failure: Callable[[NumadeckError], object],
    ) -> None:
        """Both callbacks run on the window's thread."""
        if not self._is_closed:
            self.pending += 1
            future = self._thread.submit(job)
            future.add_done_callback(lambda done: self._finished.emit(done, then, on_failure))

    def close(self) -> None:
        self._is_closed = True
        self._thread.shutdown(wait=False)

    def _deliver(self, done: Future[Any], then: Any, on_failure: Any) -> None:
        self.pending -= 1
        if self._is_closed:
            return
        try:
            value = done.result()
        except NumadeckError as error:
            on_failure(error)
        else:
            then(value)
