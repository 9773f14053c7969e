"""How far one model's predictions are from another's, token by token."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from numadeck.arrays import Floats, TokenIds
from numadeck.protocol.quality_report import Estimate

CHUNK = 32  # Positions whose logits are held at once.


@dataclass
class Divergence:
    """Keeps a few numbers for each position, and none of the logits."""

    kls: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    source_losses: list[float] = field(default_factory=list)
    choices: list[int] = field(default_factory=list)
    source_choices: list[int] = field(default_factory=list)

    def add(self, source_logits: Floats, logits: Floats, following: TokenIds) -> None:
        """`following` holds the token that really came after each position."""
        for source_row, row, token in zip(source_logits, logits, following, strict=True):
            source, own = _log_softmax(source_row), _log_softmax(row)
            # No matrix product: BLAS would start threads beside the model's.
            self.kls.append(max(0.0, float((np.exp(source) * (source - own)).sum())))
            self.losses.append(-float(own[token]))
            self.source_losses.append(-float(source[token]))
            self.choices.append(int(own.argmax()))
            self.source_choices.append(int(source.argmax()))

    @property
    def kl(self) -> Estimate:
        return _mean(self.kls)

    @property
    def top1(self) -> Estimate:
        return _mean(
            [float(a == b) for a, b in zip(self.choices, self.source_choices, strict=True)]
        )

    @property
    def perplexity(self) -> Estimate:
        return _exponential(_mean(self.losses))

    @property
    def source_perplexity(self) -> Estimate:
        return _exponential(_mean(self.source_losses))


def _log_softmax(logits: Floats) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64)
    shifted -= shifted.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def _mean(values: list[float]) -> Estimate:
    deviation = float(np.std(values, ddof=1)) if len(values) > 1 else 0.0
    return Estimate(float(np.mean(values)), deviation / math.sqrt(len(values)))


def _exponential(mean: Estimate) -> Estimate:
    value = math.exp(min(mean.value, 700.0))  # Beyond that, a float overflows.
    return Estimate(value, value * mean.error)
