"""Guesses that the text repeats what followed its last few tokens earlier."""

from collections.abc import Sequence
from itertools import cycle, islice

from numadeck.arrays import Floats
from numadeck.monitor import Monitor
from numadeck.runtime.drafting.source import DraftSource

_LONGEST_MATCH = 32


class Lookup(DraftSource):
    """The level is the length of the match, less one: long matches rarely end."""

    longest = 15
    expected_acceptance = (0.12, 0.25, 0.4, 0.55, 0.65, 0.75, 0.8, 0.85, 0.85, 0.9)

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._text = ""  # One character for each token, so that searching runs in C.
        self._continuation = 0

    def for_reply(self) -> "Lookup":
        return Lookup()

    def level(self, tokens: Sequence[int]) -> int | None:
        self._follow(tokens)
        text, end, matched = self._text, len(tokens) - 1, 0
        # A longer suffix cannot end later than a shorter one does, so each search resumes.
        while matched < _LONGEST_MATCH:
            start = text.rfind(text[-matched - 1 :], 0, end)
            if start < 0:
                break
            matched += 1
            end = start + matched
        self._continuation = end
        return matched - 1 if matched else None

    def guess(
        self, tokens: Sequence[int], hidden: Floats | None, count: int, monitor: Monitor
    ) -> list[int]:
        # A match close to the end is a loop, which goes round again.
        return list(islice(cycle(tokens[self._continuation : self._continuation + count]), count))

    def close(self) -> None:
        self._tokens, self._text = [], ""

    def _follow(self, tokens: Sequence[int]) -> None:
        if tokens[: len(self._tokens)] != self._tokens:
            self.close()
        added = tokens[len(self._tokens) :]
        self._tokens += added
        self._text += "".join(map(chr, added))
