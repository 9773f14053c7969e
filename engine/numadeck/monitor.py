"""Progress, warnings and cancellation for long work."""

import logging
import threading
from typing import Literal

from numadeck.errors import CancelledError

Unit = Literal["bytes", "tokens", "steps"]


class Monitor:
    """Follows one piece of work. This base logs warnings; subclasses show the rest."""

    may_download = True

    def __init__(self) -> None:
        self._cancelled = threading.Event()

    def progress(self, stage: str, done: int, total: int, unit: Unit = "bytes") -> None:
        """Note how far `stage` has come. A total of 0 means unknown."""

    def weight_loaded(self, name: str) -> None:
        """Note that a weight of the plan is now in place."""

    def warn(self, message: str) -> None:
        logging.getLogger("numadeck").warning(message)

    def cancel(self) -> None:
        """Ask the work to stop. Safe from any thread."""
        self._cancelled.set()

    def check(self) -> None:
        """Raise `CancelledError` once `cancel` has been called."""
        if self._cancelled.is_set():
            raise CancelledError


class WarningCollector(Monitor):
    """Keeps warnings, to be shown later."""

    def __init__(self) -> None:
        super().__init__()
        self.warnings: list[str] = []

    def warn(self, message: str) -> None:
        self.warnings.append(message)


class Quiet(Monitor):
    """For a small part of some work: its progress is not shown, but it warns and stops alike."""

    def __init__(self, parent: Monitor) -> None:
        super().__init__()
        self.parent, self.may_download = parent, parent.may_download

    def warn(self, message: str) -> None:
        self.parent.warn(message)

    def check(self) -> None:
        self.parent.check()


class WarnsOnce(Quiet):
    """For work that repeats a part many times."""

    def __init__(self, parent: Monitor) -> None:
        super().__init__(parent)
        self._warned: set[str] = set()

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            super().warn(message)
