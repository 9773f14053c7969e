"""Which trial wins, which tie with it, and which form the frontier."""

import math
import statistics
from collections.abc import Sequence

from numadeck.protocol.quality_report import Estimate
from numadeck.protocol.tune_report import Goal, Trial

_ERRORS = 2.0  # Standard errors of a difference, within which it is noise.
_DRIFT = 0.02  # Repeats that follow one another agree better than the machine does over a minute.
_MEDIAN_ERROR = math.sqrt(math.pi / 2)  # Over the standard error of a mean.


def estimate_rate(samples: Sequence[float]) -> Estimate:
    deviation = statistics.stdev(samples) if len(samples) > 1 else 0.0
    return Estimate(statistics.median(samples), _MEDIAN_ERROR * deviation / math.sqrt(len(samples)))


def speed(trial: Trial, goal: Goal) -> Estimate:
    return (trial.prefill_tps if goal == "prefill" else trial.decode_tps) or Estimate(0.0, 0.0)


def rank(trials: Sequence[Trial], goal: Goal) -> tuple[int | None, tuple[int, ...]]:
    """The best trial and its ties. Next to the fastest, clearly better quality wins, then age."""
    valid = [trial for trial in trials if trial.status == "ok"]
    if not valid:
        return None, ()
    if goal == "memory":
        least = min(trial.peak_bytes for trial in valid)
        valid = [trial for trial in valid if trial.peak_bytes <= least * 1.001]
    top = max(speed(trial, goal).value for trial in valid)
    close = [trial for trial in valid if speed(trial, goal).value >= top * (1 - _DRIFT)]
    truest = min(map(_kl, close))
    best = next(trial for trial in close if _kl(trial) <= 1.1 * truest + 1e-4)
    tied = (each for each in valid if _is_tie(speed(each, goal), speed(best, goal)))
    return best.number, tuple(each.number for each in tied if each is not best)


def frontier(trials: Sequence[Trial], goal: Goal) -> tuple[int, ...]:
    costs = {
        trial.number: (-speed(trial, goal).value, trial.peak_bytes, _kl(trial))
        for trial in trials
        if trial.decode_tps
    }
    return tuple(
        number
        for number, own in costs.items()
        if not any(
            other != own and all(a <= b for a, b in zip(other, own, strict=True))
            for other in costs.values()
        )
    )


def _kl(trial: Trial) -> float:
    return trial.kl.value if trial.kl else 0.0


def _is_tie(one: Estimate, other: Estimate) -> bool:
    noise = _ERRORS * math.hypot(one.error, other.error)
    return abs(one.value - other.value) <= max(noise, _DRIFT * max(one.value, other.value))
