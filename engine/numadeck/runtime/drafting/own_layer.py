"""Guesses with the model's own MTP layer, which keeps a cache of its own.

Its position p reads the target's state at p and the token at p + 1.
"""

from collections.abc import Callable, Sequence

import numpy as np

from numadeck.architectures.operations import Embed, Norm
from numadeck.architectures.prediction import Prediction
from numadeck.architectures.reading import read_weight
from numadeck.arrays import Floats
from numadeck.backends.backend import Backend
from numadeck.checkpoints.checkpoint import Checkpoint
from numadeck.monitor import Monitor
from numadeck.runtime.cache import Match
from numadeck.runtime.drafting.source import DraftSource
from numadeck.runtime.sequences import CachedSequence, Extent
from numadeck.runtime.stepping import cache_for


class Predictor:
    """The loaded layer, which all replies share."""

    def __init__(
        self, prediction: Prediction, checkpoint: Checkpoint, own: Backend, target: Backend
    ) -> None:
        self.backend, self.cache, self._target = own, cache_for(own), target
        table = next(op.table for op in target.program.prologue if isinstance(op, Embed))
        self._embed = checkpoint.map_rows(table.sources[0].tensor)
        self._joining = [weight.name for weight in prediction.joining]
        self._token_norm = _norm(checkpoint, prediction.token_norm)
        self._state_norm = _norm(checkpoint, prediction.state_norm)

    def start(self, tokens: list[int], states: Floats) -> Floats:
        """What the layer reads, from the outputs of the target or of the layer itself."""
        program, multiply = self.backend.program, self.backend.multiply
        streams = states[:, -program.width(program.inputs) :]
        streams = self._state_norm(streams.reshape(len(tokens), -1, program.hidden_size))
        embedded = self._token_norm(self._embed(np.array(tokens))[:, None])[:, 0]

        def join(stream: Floats) -> Floats:
            halves = [embedded, stream] if self._joining[1:] else [np.hstack([embedded, stream])]
            total: Floats = np.sum([*map(multiply, self._joining, halves)], axis=0)
            return total

        return np.hstack([join(np.ascontiguousarray(each)) for each in streams.swapaxes(0, 1)])

    def extend(self, sequence: CachedSequence, tokens: list[int], states: Floats) -> Floats:
        """Reads at most a batch, and returns the outputs of the last token."""
        self.cache.aim(sequence, _extent(len(sequence.tokens) + len(tokens)))
        is_reserved = self.cache.reserve(sequence, len(tokens))
        assert is_reserved, "the pools have room for any one sequence"
        span = self.cache.span(sequence, tokens, (), hidden=True)
        span.inputs = self.start(tokens, states)
        [output] = self.backend.run([span])
        self.backend.require_finite(output)
        self.cache.advance(sequence, tokens, len(tokens))
        assert output.hidden is not None
        return output.hidden[-1:]

    def draft(self, sequence: CachedSequence, state: Floats, count: int) -> list[int]:
        """Later guesses extend a fork, since an indexer's state cannot be rewound."""
        guesses: list[int] = []
        fork = self.cache.open(Match(sequence, len(sequence.tokens)), sequence.extent)
        try:
            while len(guesses) < count and (not guesses or self.cache.reserve(fork, 1)):
                state = self.extend(fork, guesses[-1:], state) if guesses else state
                guesses.append(int(self.logits(state).argmax()))
        finally:
            self.cache.drop(fork)
        return guesses

    def logits(self, state: Floats) -> Floats:
        row: Floats = self._target.multiply("head", state[:, : self.backend.program.hidden_size])[0]
        return row


class OwnLayer(DraftSource):
    needs_states = True
    longest = 4
    expected_acceptance = (0.8, 0.7, 0.6, 0.5)

    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor
        self._sequence: CachedSequence | None = None
        self._unread: list[Floats] = []  # The states that end at `_end`.
        self._end = 0

    def for_reply(self) -> "OwnLayer":
        return OwnLayer(self.predictor)

    def follow(self, tokens: Sequence[int], position: int, states: Floats) -> None:
        if position > self._end:
            self._unread, self._end = [], position
        if len(new := states[self._end - position :]):
            if sum(map(len, self._unread)) >= self.predictor.backend.plan.batch:
                self.guess(tokens, None, 0, Monitor())
            self._unread.append(new.copy())
            self._end += len(new)

    def level(self, tokens: Sequence[int]) -> int | None:
        is_current = self._unread and self._end == len(tokens) - 1
        return 0 if is_current and len(tokens) < self.predictor.cache.plan.context else None

    def guess(
        self, tokens: Sequence[int], hidden: Floats | None, count: int, monitor: Monitor
    ) -> list[int]:
        predictor, cache = self.predictor, self.predictor.cache
        text, states = list(tokens[1 : self._end + 1]), np.vstack(self._unread)
        first, extent = len(text) - len(states), _extent(len(text))
        match = cache.find(text, first, extent, self._sequence)
        self._sequence = sequence = cache.open(match, extent, self._sequence)
        try:
            while (done := len(sequence.tokens)) < len(text):
                monitor.check()
                stop = min(
                    done + predictor.backend.plan.batch, first if done < first else len(text)
                )
                # The target gives no states for a prefix that it reuses. Zeros stand in for those
                # that this cache lacks, which can only make guesses worse.
                blank = np.zeros((stop - done, states.shape[1]), np.float32)
                given = blank if done < first else states[done - first : stop - first]
                state = predictor.extend(sequence, text[done:stop], given)
            self._unread = []
            return predictor.draft(sequence, state, min(count, cache.plan.context - len(text)))
        finally:
            cache.keep(sequence)

    def close(self) -> None:
        self.predictor.backend.close()


def _extent(length: int) -> Extent:
    return Extent(length, length)


def _norm(checkpoint: Checkpoint, norm: Norm) -> Callable[[Floats], Floats]:
    """For [tokens, streams, width]."""
    assert norm.weight is not None
    gains = read_weight(checkpoint, norm.weight)

    def apply(values: Floats) -> Floats:
        sizes = np.sqrt(np.square(values).mean(axis=-1, keepdims=True) + norm.epsilon)
        return np.asarray(values / sizes * gains.reshape(-1, values.shape[-1]), np.float32)

    return apply
