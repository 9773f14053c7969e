"""A drafter that asks its source for only as many tokens as are likely to pay."""

from collections.abc import Sequence

from numadeck.architectures.program import Program
from numadeck.architectures.rope import turns_alike
from numadeck.arrays import Floats
from numadeck.monitor import Monitor
from numadeck.runtime.drafting.pacing import Pacer
from numadeck.runtime.drafting.source import DraftSource


class PacedDrafter:
    def __init__(self, source: DraftSource, target: Program) -> None:
        self.source = source
        self.needs_hidden = source.needs_hidden
        self._target = target
        self._pacer = Pacer(source.expected_acceptance, source.longest)
        self._level = 0
        self._length = 0  # Of the tokens that the current reply will come back with.

    def propose(
        self, tokens: Sequence[int], hidden: Floats | None, limit: int, monitor: Monitor
    ) -> list[int]:
        if len(tokens) != self._length:
            self._pacer.start_reply()
        self._length = len(tokens)
        level = self.source.level(tokens)
        if level is None:
            return []
        self._level, count = level, self._pacer.length(level, limit)
        # Where rope depends on the length, a batch would not compute what single steps do.
        if count == 0 or not turns_alike(self._target, len(tokens), len(tokens) + count):
            return []
        return self.source.guess(tokens, hidden, count, monitor)

    def record(self, proposed: int, accepted: int, seconds: float) -> None:
        self._length += accepted + 1
        self._pacer.record(self._level, proposed, accepted, seconds)

    def close(self) -> None:
        self.source.close()
