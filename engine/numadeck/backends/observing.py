"""What a step tells those who watch it: its times, and the experts that it chose."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from numadeck.architectures.program import Program

Counts = NDArray[np.int64]


class Delay(NamedTuple):
    """Planted on purpose, to check that a trace finds it. -1 stands for all."""

    operation: int = -1
    worker: int = -1
    nanoseconds: int = 0


@dataclass(slots=True)
class Observation:
    """One step. The head counts as one more operation, after the program's last."""

    tokens: int
    lengths: tuple[int, ...]  # Of each span's sequence, once the step is over.
    choices: NDArray[np.int32]  # For each of `Program.routings` in turn, [tokens, top_k].
    is_timed: bool
    delay: Delay
    started_ns: int  # By `time.perf_counter_ns`.
    ended_ns: int = 0
    # [worker, barrier]: the operation, and the nanoseconds from the step's start at which the
    # worker arrived and left. Work fills the rest. The first wait is for the step to begin.
    marks: Counts | None = None
    # When it left each machine and reached the next, likewise. The marks count these as waits.
    links: tuple[tuple[int, int], ...] = ()


class Observer(Protocol):
    """It is called on the thread that steps, so it must be quick."""

    delay: Delay

    def wants_times(self) -> bool: ...

    def stepped(self, step: Observation) -> None: ...


def count_choices(program: Program, steps: Sequence[Observation]) -> Counts:
    """[step, routing, expert]: how many tokens chose it."""
    routings = program.routings
    most = max((op.count for op in routings), default=0)
    places = np.repeat(np.arange(len(routings)) * most, [op.routing.top_k for op in routings])
    counts = np.zeros((len(steps), len(routings) * most), np.int64)
    for row, step in zip(counts, steps, strict=True) if routings else ():
        row[:] = np.bincount(np.repeat(places, step.tokens) + step.choices, minlength=len(row))
    return counts.reshape(len(steps), len(routings), most)


def worked_and_waited(marks: Counts) -> tuple[Counts, Counts]:
    """[worker, barrier]: nanoseconds before each barrier, and at it.

    The time until the first worker begins is the host's, and is in neither.
    """
    arrived, left = marks[..., 1], marks[..., 2]
    worked, waited = np.zeros_like(left), left - arrived
    worked[:, 1:] = arrived[:, 1:] - left[:, :-1]
    waited[:, 0] -= left[:, 0].min()
    return worked, waited


def end_to_end(legs: list[Counts]) -> Counts:
    """The time between two legs is the crossing, which counts as waiting for the later one."""
    workers, joined = max(map(len, legs)), list[Counts]()
    for leg in legs:
        marks = np.repeat(leg, workers // len(leg), 0)
        since = joined[-1][:, -1:, 2:] if joined else 0
        marks[:, :1, 1:2] = since
        marks[..., 1:] = np.maximum(marks[..., 1:], since)
        joined.append(marks)
    return np.concatenate(joined, 1)
