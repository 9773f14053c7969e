"""Ends a streamed text at a stop string, without ever showing part of one."""

from collections.abc import Sequence
from itertools import compress


class StopFilter:
    """Passes text on, holding back any tail that could still become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._longest = max(map(len, stops), default=0)
        self._held = ""
        self._is_shown: list[bool] = []  # For each character that is held.
        self.has_stopped = False

    def push(self, text: str) -> str:
        """The text that is now safe to show."""
        return self._push(text, is_shown=True)

    def push_hidden(self, spelling: str) -> str:
        """A special token, which is never shown, and counts only for the stops that name it."""
        is_named = any(spelling in stop or spelling.startswith(stop) for stop in self._stops)
        return self._push(spelling, is_shown=False) if is_named else ""

    def flush(self) -> str:
        """What was held back, once no more text will come."""
        return "" if self.has_stopped else self._release(len(self._held))

    def _push(self, text: str, is_shown: bool) -> str:
        if self.has_stopped:
            return ""
        self._is_shown += [is_shown] * len(text)
        text = self._held = self._held + text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.has_stopped = True
            return self._release(min(found))
        for start in range(max(len(text) - self._longest + 1, 0), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return self._release(start)
        return self._release(len(text))

    def _release(self, count: int) -> str:
        text = "".join(compress(self._held[:count], self._is_shown))
        self._held, self._is_shown = self._held[count:], self._is_shown[count:]
        return text
