"""Steps of cached sequences without the scheduler, for work that has a backend to itself."""

from collections.abc import Callable, Mapping
from functools import partial

from numadeck.backends.backend import Backend, Finish
from numadeck.backends.batch import NO_PAGE, Output
from numadeck.monitor import Monitor
from numadeck.planning.plan import PAGE
from numadeck.runtime.cache import SequenceCache
from numadeck.runtime.sequences import CachedSequence, Extent


def cache_for(backend: Backend) -> SequenceCache:
    program = backend.program
    return SequenceCache(backend.plan.cache, program.ropes, backend.copy_page, program.reach)


class Stepper:
    """The caller sees to it that the open sequences fit the pools together."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.cache = cache_for(backend)

    def open(self, extent: Extent) -> CachedSequence:
        """An empty sequence."""
        return self.cache.open(self.cache.find([], 0, extent), extent)

    def step(self, inputs: Mapping[CachedSequence, list[int]], monitor: Monitor) -> list[Output]:
        """Extend several sequences together, with logits for the last token of each."""
        return self.begin(inputs, monitor)()

    def begin(
        self, inputs: Mapping[CachedSequence, list[int]], monitor: Monitor
    ) -> Callable[[], list[Output]]:
        """The first half of `step`. What it returns is the second."""
        cache = self.cache
        monitor.check()
        for sequence, tokens in inputs.items():
            is_reserved = cache.reserve(sequence, len(tokens))
            assert is_reserved
        has_head = self.backend.program.head is not None
        spans = [
            cache.span(sequence, tokens, [len(tokens) - 1] * has_head, hidden=False)
            for sequence, tokens in inputs.items()
        ]
        return partial(self._finish, inputs, self.backend.begin(spans), monitor)

    def _finish(
        self, inputs: Mapping[CachedSequence, list[int]], finish: Finish, monitor: Monitor
    ) -> list[Output]:
        outputs = finish(None, monitor)
        for (sequence, tokens), output in zip(inputs.items(), outputs, strict=True):
            self.backend.require_finite(output)
            self.cache.advance(sequence, tokens, len(tokens))
        return outputs

    def next_inputs(self, sequence: CachedSequence, tokens: list[int]) -> list[int]:
        """As much as one step can read of what `tokens` has beyond the sequence."""
        self.cache.aim(sequence, Extent(len(tokens), sequence.extent.prompt_length))
        count = min(self.backend.plan.batch, self.cache.longest_step(sequence))
        return tokens[len(sequence.tokens) : len(sequence.tokens) + count]

    def feign(self, sequence: CachedSequence, tokens: list[int], monitor: Monitor) -> None:
        """Reach the end of `tokens` quickly, for timing what follows: pages repeat the first."""
        backend, cache = self.backend, self.cache
        while inputs := self.next_inputs(sequence, tokens):
            first = len(sequence.tokens) // PAGE
            # Recurrent state cannot be copied from a page, and a window may have let the last go.
            if (
                not first
                or cache.plan.slots
                or any(p[first - 1] == NO_PAGE for p in sequence.pages)
            ):
                self.step({sequence: inputs}, monitor)
                continue
            monitor.check()
            kept = [pages[first - 1] for pages in sequence.pages]
            is_reserved = cache.reserve(sequence, len(inputs))
            assert is_reserved
            for pool, (source, pages) in enumerate(zip(kept, sequence.pages, strict=True)):
                for target in set(pages[first:]) - {source}:
                    backend.copy_page(pool, source, target)
            cache.advance(sequence, inputs, len(inputs))

    def catch_up(self, sequence: CachedSequence, tokens: list[int], monitor: Monitor) -> Output:
        """Read the rest of `tokens`, which is at least one, for the logits of the last."""
        while True:
            [output] = self.step({sequence: self.next_inputs(sequence, tokens)}, monitor)
            if len(sequence.tokens) == len(tokens):
                return output
