"""Chooses how many tokens to draft, from measured acceptance and measured cost.

Measurements fade back to hopeful expectations. So a draft that has not paid is tried again now
and then, which is how a change in the text or in the machine's load gets noticed.
"""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

_EXPECTED_TOKEN_COST = 0.2  # Of each drafted token, in plain steps.
_EXPECTATION_WEIGHT = 2  # As many measurements as an expectation is worth.
_LEAST_GAIN = 1.03  # Anything smaller is within the noise of the timings.
_FADE_INTERVAL = 32  # Steps.
_FADE = 0.85
_COST_LIFETIME = 512  # Steps.
_TRUSTED_SAMPLES = 3
_PLAIN_INTERVAL = 64  # The most steps without timing a plain one, which slows with depth.


class Outcome(NamedTuple):
    """How one reply's draft fared in a step."""

    level: int
    proposed: int
    accepted: int


class _Cost(NamedTuple):
    step: int
    length: int
    plain_steps: float


class Pacer:
    def __init__(self, expected_acceptance: Sequence[float], longest: int) -> None:
        self._expected = expected_acceptance
        self._hits = [0.0] * len(expected_acceptance)
        self._tries = [0.0] * len(expected_acceptance)
        self._longest = longest
        self._step = self._last_plain_step = 0
        self._plain_seconds: deque[float] = deque(maxlen=5)
        self._samples: deque[_Cost] = deque(maxlen=64)
        self._costs = self._estimate_costs()

    def length(self, level: int, limit: int) -> int:
        """The draft length, possibly 0, that promises the most tokens a second."""
        is_timed = len(self._plain_seconds) >= _TRUSTED_SAMPLES
        if not is_timed or self._step - self._last_plain_step >= _PLAIN_INTERVAL:
            return 0
        best, best_rate, tokens, all_right = 0, _LEAST_GAIN, 1.0, 1.0
        for length, cost in enumerate(self._costs[:limit], start=1):
            all_right *= self._acceptance(level + length - 1)
            tokens += all_right
            if tokens / cost > best_rate:
                best, best_rate = length, tokens / cost
        return best

    def start_reply(self) -> None:
        """Forget good luck: after an edit, the next reply may repeat nothing at all."""
        for slot, expected in enumerate(self._expected):
            if self._acceptance(slot) > expected:
                self._hits[slot] = self._tries[slot] = 0.0

    def record(self, outcomes: Sequence[Outcome], seconds: float) -> None:
        self._step += 1
        for level, length, accepted in outcomes:
            # Tokens after the first wrong one were never put to the test.
            for index in range(min(accepted + 1, length)):
                slot = self._slot(level + index)
                self._tries[slot] += 1
                self._hits[slot] += index < accepted
        if proposed := math.ceil(sum(each.proposed for each in outcomes) / len(outcomes)):
            self._samples.append(_Cost(self._step, proposed, seconds / median(self._plain_seconds)))
        else:
            self._plain_seconds.append(max(seconds, 1e-9))
            self._last_plain_step = self._step
        fades = self._step % _FADE_INTERVAL == 0
        if fades:
            self._hits = [hits * _FADE for hits in self._hits]
            self._tries = [tries * _FADE for tries in self._tries]
        if proposed or fades:
            self._costs = self._estimate_costs()

    def _slot(self, level: int) -> int:
        return min(level, len(self._expected) - 1)

    def _acceptance(self, level: int) -> float:
        slot = self._slot(level)
        hits = self._hits[slot] + _EXPECTATION_WEIGHT * self._expected[slot]
        return hits / (self._tries[slot] + _EXPECTATION_WEIGHT)

    def _estimate_costs(self) -> list[float]:
        """In plain steps, for lengths from 1. Kernels work in tiles, so these form no line, and
        a length's own timings win over the general slope. Medians ignore interruptions."""
        timings: dict[int, list[float]] = {length: [] for length in range(1, self._longest + 1)}
        slopes = [_EXPECTED_TOKEN_COST] * _EXPECTATION_WEIGHT
        for sample in self._samples:
            if self._step - sample.step < _COST_LIFETIME:
                timings[sample.length].append(sample.plain_steps)
                slopes.append((sample.plain_steps - 1) / sample.length)
        slope = median(slopes)
        return [
            max(median(own) if len(own) >= _TRUSTED_SAMPLES else 1 + slope * length, 1.0)
            for length, own in timings.items()
        ]
