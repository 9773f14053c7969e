"""Where the machines of a ring learn each other's addresses. It is filled through ssh."""

import threading
from collections.abc import Callable

_POLL_S = 0.05


class Directory:
    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._changed = threading.Condition()

    def __len__(self) -> int:
        return len(self._values)

    def add(self, key: str, value: bytes) -> None:
        with self._changed:
            self._values[key] = value
            self._changed.notify_all()

    def find(self, key: str, among: int, check: Callable[[], None]) -> bytes:
        """Waits for all `among`, so that nobody's time to connect runs out on a slow starter."""
        while True:
            check()
            with self._changed:
                if key in self._values and len(self._values) >= among:
                    return self._values[key]
                self._changed.wait(_POLL_S)
