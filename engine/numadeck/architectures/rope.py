"""Rotary position tables. Angles are computed in float64, whatever the model's dtype."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from numadeck.architectures.config import invalid_config
from numadeck.architectures.program import Program
from numadeck.arrays import Floats

Doubles = NDArray[np.float64]


@dataclass(frozen=True)
class Rope:
    """Pair i turns by position · base^(-2i / width) / divisors[i]."""

    width: int
    base: float
    divisors: tuple[float, ...] | None = None
    magnitude: float = 1.0  # Multiplies cosines and sines.
    run: int = 1  # All positions of a run this long turn as its first does.
    # Queries grow by 1 + query_growth · ln(1 + position // query_period).
    query_growth: float = 0.0
    query_period: int = 1

    def __post_init__(self) -> None:
        if self.width < 2 or self.width % 2:
            raise invalid_config(f"rope turns pairs of values, but would cover {self.width}")

    def regime(self, length: int, prompt_length: int) -> int:
        """Equal for two sequences exactly when they turn their positions alike."""
        return 0

    def angles(self, start: int, stop: int, length: int, prompt_length: int) -> Floats:
        regime = self.regime(length, prompt_length)
        frequencies = self._stretched(regime) if regime else self.frequencies
        positions = np.arange(start, stop)
        turns = (positions - positions % self.run)[:, None] * frequencies
        table = np.ones((stop - start, self.width + 1), np.float32)
        table[:, : self.width // 2] = np.cos(turns) * self.magnitude
        table[:, self.width // 2 : -1] = np.sin(turns) * self.magnitude
        if self.query_growth:
            table[:, -1] += self.query_growth * np.log1p(positions // self.query_period)
        return table

    @cached_property
    def frequencies(self) -> Doubles:
        return self._divided_by(self.divisors or 1.0)

    @cached_property
    def _exponents(self) -> Doubles:
        return np.arange(0, self.width, 2) / self.width

    def _stretched(self, regime: int) -> Doubles:
        """The frequencies of a regime other than 0."""
        raise NotImplementedError

    def _divided_by(self, divisors: tuple[float, ...] | float) -> Doubles:
        return np.asarray(self.base**-self._exponents / np.array(divisors), np.float64)

    def _with_larger_base(self, alpha: float) -> Doubles:
        growth: float = alpha ** (self.width / max(self.width - 2, 1))
        return self.frequencies * growth**-self._exponents


@dataclass(frozen=True, kw_only=True)
class DynamicRope(Rope):
    """Past the trained length, the base grows with every token."""

    trained_length: int
    factor: float

    def regime(self, length: int, prompt_length: int) -> int:
        return length if length > self.trained_length else 0

    def _stretched(self, regime: int) -> Doubles:
        return self._with_larger_base(self.factor * (regime / self.trained_length - 1) + 1)


@dataclass(frozen=True, kw_only=True)
class LongRope(Rope):
    """Past the trained length, a second set of divisors applies to every position."""

    trained_length: int
    long_divisors: tuple[float, ...]

    def regime(self, length: int, prompt_length: int) -> int:
        return int(length > self.trained_length)

    def _stretched(self, regime: int) -> Doubles:
        return self._long_frequencies

    @cached_property
    def _long_frequencies(self) -> Doubles:
        return self._divided_by(self.long_divisors)


@dataclass(frozen=True, kw_only=True)
class PromptScaledRope(Rope):
    """A long prompt fixes a larger base, and late queries grow with the log of their position."""

    trained_length: int
    scales_base: bool
    scales_queries: bool

    def regime(self, length: int, prompt_length: int) -> int:
        if not self.scales_base or prompt_length <= self.trained_length:
            return 0
        return math.ceil(math.log2(prompt_length / self.trained_length))

    def angles(self, start: int, stop: int, length: int, prompt_length: int) -> Floats:
        table = super().angles(start, stop, length, prompt_length)
        if self.scales_queries and stop > self.trained_length:
            growth = np.log(np.arange(start, stop) + 1) / math.log(max(self.trained_length, 2))
            table[:, -1] = np.maximum(growth, 1)
        return table

    def _stretched(self, regime: int) -> Doubles:
        return self._with_larger_base(2 ** (regime + 1) - 1)


def turns_alike(program: Program, length: int, other_length: int) -> bool:
    """Whether tokens get the same angles in a decoding step that ends at either length."""
    return all(
        rope.regime(length, 0) == rope.regime(other_length, 0)
        for rope in program.ropes
        if isinstance(rope, Rope)
    )
