"""Which trial wins, which tie with it, and which form the frontier."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from numadeck.protocol.quality_report import Estimate
from numadeck.protocol.tune_report import Goal, Trial

_ERRORS = 2.0  # Standard errors of a difference, within which it is noise.
_DRIFT = 0.02  # Repeats that follow one another agree better than the machine does over a minute.
_WIDEST_TIE = 0.08  # Where noise could hide more than this, nothing is known yet.


class Ranking(NamedTuple):
    best: int | None = None
    ties: tuple[int, ...] = ()
    unsettled: tuple[int, ...] = ()


def speed(trial: Trial, goal: Goal) -> Estimate:
    return (trial.prefill_tps if goal == "prefill" else trial.decode_tps) or Estimate(0.0, 0.0)


def rank(trials: Sequence[Trial], goal: Goal) -> Ranking:
    """Next to the fastest, clearly better quality wins, then age."""
    valid = [trial for trial in trials if trial.status == "ok"]
    if not valid:
        return Ranking()
    if goal == "memory":
        least = min(trial.peak_bytes for trial in valid)
        valid = [trial for trial in valid if trial.peak_bytes <= least * 1.001]
    top = max(speed(trial, goal).value for trial in valid)
    close = [trial for trial in valid if speed(trial, goal).value >= top * (1 - _DRIFT)]
    truest = min(map(_kl, close))
    best = next(trial for trial in close if _kl(trial) <= 1.1 * truest + 1e-4)
    ties: list[int] = []
    unsettled: list[int] = []
    for trial in (each for each in valid if each is not best):
        own, lead = speed(trial, goal), speed(best, goal)
        noise = _ERRORS * math.hypot(own.error, lead.error)
        if abs(own.value - lead.value) <= max(noise, _DRIFT * top):
            (ties if noise <= _WIDEST_TIE * top else unsettled).append(trial.number)
    return Ranking(best.number, tuple(ties), tuple(unsettled))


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
