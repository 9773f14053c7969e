"""Measurements as numbers and in words, the same in the window, the terminal and a report."""

import math
import statistics
from collections.abc import Sequence

from numadeck.protocol.quality_report import Estimate

BALANCED_KL = 0.05
BEST_KL = 0.005
_MEDIAN_ERROR = math.sqrt(math.pi / 2)  # Over the standard error of a mean.
# Against what plain rounding does to a model of a few billion parameters.
_KL_WORDS = (
    (BEST_KL, "practically the source, as q8_0 usually is"),
    (0.015, "hard to notice, like q6_k"),
    (BALANCED_KL, "a slight loss, like q5_k"),
    (0.15, "a noticeable loss, like plain 4-bit weights"),
    (0.5, "clearly worse, like 3-bit weights"),
)


def estimate_rate(samples: Sequence[float]) -> Estimate:
    """The median, and its standard error."""
    deviation = statistics.stdev(samples) if len(samples) > 1 else 0.0
    return Estimate(statistics.median(samples), _MEDIAN_ERROR * deviation / math.sqrt(len(samples)))


def describe_kl(kl: float) -> str:
    return next((words for most, words in _KL_WORDS if kl <= most), "badly damaged, like 2 bits")


def plain_number(value: float) -> str:
    """Three digits, and no exponent for the sizes that people read."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value else "0"


def with_error(estimate: Estimate, scale: float = 1, unit: str = "") -> str:
    value = plain_number(estimate.value * scale)
    decimals = len(value.partition(".")[2])
    error = estimate.error * scale
    shown = f"{error:.1g}" if "e" in value or error < 10**-decimals else f"{error:,.{decimals}f}"
    return f"{value}{unit} ± {shown}"


def rough_rate(tokens_per_second: float) -> str:
    """An estimate deserves two digits."""
    return f"≈{float(f'{tokens_per_second:.2g}'):,g}"


def round_limit(value: float) -> float:
    """The least axis limit above `value` whose quarters are round numbers."""
    step = max(value, 1e-3) / 4
    power = 10.0 ** math.floor(math.log10(step))
    factors = (1, 1.5, 2, 2.5, 3, 4, 5, 7.5, 10)
    return 4 * power * next(factor for factor in factors if factor * power >= step)
