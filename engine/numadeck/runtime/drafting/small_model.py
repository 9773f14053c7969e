"""Guesses with a smaller model's greedy continuation."""

from collections.abc import Sequence

from numadeck.arrays import Floats
from numadeck.monitor import Monitor
from numadeck.runtime.drafting.source import DraftSource
from numadeck.runtime.sequences import CachedSequence, Extent
from numadeck.runtime.stepping import Stepper


class SmallModel(DraftSource):
    def __init__(self, stepper: Stepper, vocabulary: int) -> None:
        """`vocabulary` counts the tokens that both models know."""
        self._stepper = stepper
        self._vocabulary = vocabulary
        self._context = stepper.backend.plan.cache.context
        self._sequence: CachedSequence | None = None

    def for_reply(self) -> "SmallModel":
        return SmallModel(self._stepper, self._vocabulary)

    def level(self, tokens: Sequence[int]) -> int | None:
        return 0 if len(tokens) <= self._context and max(tokens) < self._vocabulary else None

    def guess(
        self, tokens: Sequence[int], hidden: Floats | None, count: int, monitor: Monitor
    ) -> list[int]:
        cache, text, last = self._stepper.cache, list(tokens), self._sequence
        extent = Extent(len(text), last.extent.prompt_length if last else len(text))
        match = cache.find(text, len(text) - 1, extent, last)
        self._sequence = sequence = cache.open(match, extent, last)
        try:
            for _ in range(min(count, self._context - len(text) + 1)):
                logits = self._stepper.catch_up(sequence, text, monitor).logits[0]
                text.append(int(logits[: self._vocabulary].argmax()))
        finally:
            cache.keep(sequence)
        return text[len(tokens) :]

    def close(self) -> None:
        self._stepper.backend.close()
