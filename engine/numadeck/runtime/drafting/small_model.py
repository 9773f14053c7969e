"""Guesses with a smaller model's greedy continuation."""

from collections.abc import Sequence

from numadeck.arrays import Floats
from numadeck.backends.backend import Backend
from numadeck.monitor import Monitor
from numadeck.runtime.cache import PrefixCache
from numadeck.runtime.drafting.source import DraftSource


class SmallModel(DraftSource):
    def __init__(self, backend: Backend, vocabulary: int) -> None:
        """`vocabulary` counts the tokens that both models know."""
        self._cache = PrefixCache(backend)
        self._vocabulary = vocabulary

    def level(self, tokens: Sequence[int]) -> int | None:
        has_room = len(tokens) <= self._cache.backend.plan.cache.context
        return 0 if has_room and max(tokens) < self._vocabulary else None

    def guess(
        self, tokens: Sequence[int], hidden: Floats | None, count: int, monitor: Monitor
    ) -> list[int]:
        room = self._cache.backend.plan.cache.context - len(tokens) + 1
        unread = tokens[self._cache.rewind_for(tokens) :]
        draft: list[int] = []
        for _ in range(min(count, room)):
            logits = self._cache.extend(unread, monitor).logits[0]
            draft.append(int(logits[: self._vocabulary].argmax()))
            unread = draft[-1:]
        return draft

    def close(self) -> None:
        self._cache.backend.close()
