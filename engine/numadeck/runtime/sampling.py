"""Chooses a token from logits, in time linear in the vocabulary."""

import random
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from numadeck.arrays import Floats
from numadeck.settings.sampling import Sampling

Indices = NDArray[np.intp]

_GREEDY_BELOW = 1e-6
_BLOCK = 256
_SORT_LIMIT = 1024


class Sampler:
    """Applies the penalty, temperature, top-k, top-p and min-p, in transformers' order."""

    def __init__(
        self, sampling: Sampling, prompt: Sequence[int], suppressed: Sequence[int] = ()
    ) -> None:
        self._sampling = sampling
        self._suppressed = list(suppressed)
        self._is_greedy = sampling.temperature < _GREEDY_BELOW
        self._seen = np.array([*{*prompt}]) if sampling.repetition_penalty != 1 else None
        if not self._is_greedy:
            seed = None if sampling.seed is None else int(sampling.seed) % (1 << 64)
            self._random = random.Random(seed)  # Unlike NumPy's, the same in every version.

    def sample(self, logits: Floats) -> int:
        """The next token, which from now on counts as seen."""
        if self._is_greedy:
            token = int(self._penalised(logits).argmax())
        else:
            tokens, weights = self.candidates(logits)
            drawn = self._draw(weights)
            token = drawn if tokens is None else int(tokens[drawn])
        if self._seen is not None and token not in self._seen:
            self._seen = np.append(self._seen, token)
        return token

    def candidates(self, logits: Floats) -> tuple[Indices | None, Floats]:
        """The tokens that pass the filters (None for all), and their relative probabilities."""
        sampling, scores, tokens = self._sampling, self._penalised(logits), None
        if 0 < sampling.top_k < len(scores):
            tokens = top_tokens(scores, sampling.top_k)
            scores = scores[tokens]
        weights: Floats = scores - scores.max()
        weights *= np.float32(1 / sampling.temperature)
        np.exp(weights, out=weights)
        floor = sampling.min_p
        if sampling.top_p < 1:
            floor = max(floor, _nucleus_floor(weights, sampling.top_p))
        if floor == 0:
            return tokens, weights
        kept = np.flatnonzero(weights >= np.float32(floor))
        return kept if tokens is None else tokens[kept], weights[kept]

    def _penalised(self, logits: Floats) -> Floats:
        if self._suppressed:
            logits = logits.copy()
            logits[[token for token in self._suppressed if token < len(logits)]] = -np.inf
        if self._seen is None:
            return logits
        penalty = np.float32(self._sampling.repetition_penalty)
        seen = self._seen[self._seen < len(logits)]
        scores, values = logits.copy(), logits[seen]
        scores[seen] = np.where(values < 0, values * penalty, values / penalty)
        return scores

    def _draw(self, weights: Floats) -> int:
        """Picks a block, then an entry in it: a running sum over everything is far slower."""
        if len(weights) <= _BLOCK:
            return self._pick(weights)
        start = _BLOCK * self._pick(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)))
        return start + self._pick(weights[start : start + _BLOCK])

    def _pick(self, weights: Floats) -> int:
        running = weights.cumsum(dtype=np.float64)
        # A point in (0, total] can land on no entry of weight zero.
        return int(running.searchsorted((1 - self._random.random()) * running[-1]))


def top_tokens(scores: Floats, count: int) -> Indices:
    """The tokens that score at least the `count`-th best, ties included, in token order."""
    lanes = max(4 * count, _SORT_LIMIT)
    if len(scores) >= 2 * lanes:
        # The count-th best of some disjoint groups' maxima cannot exceed the count-th best score.
        maxima = scores[: len(scores) // lanes * lanes].reshape(-1, lanes).max(axis=0)
        tokens = np.flatnonzero(scores >= np.partition(maxima, -count)[-count])
    else:
        tokens = np.arange(len(scores))
    values = scores[tokens]
    best: Indices = tokens[values >= np.partition(values, -count)[-count]]
    return best


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def _nucleus_floor(weights: Floats, share: float) -> float:
    """The lowest weight among the heaviest that reach `share` of the total. The top one is 1."""
    needed = share * float(weights.sum())
    band = weights
    for floor in (2.0**-8, 2.0**-14):
        heavy = weights[weights >= floor]
        if heavy.sum() >= needed:
            band = heavy
            break
    while len(band) > _SORT_LIMIT:
        middle = len(band) // 2
        band = np.partition(band, middle)
        upper = float(band[middle:].sum(dtype=np.float64))
        band, needed = (
            (band[middle:], needed) if upper >= needed else (band[:middle], needed - upper)
        )
    band = np.sort(band)[::-1]
    return float(band[min(int(band.cumsum(dtype=np.float64).searchsorted(needed)), len(band) - 1)])
