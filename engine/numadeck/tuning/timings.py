"""Every step's marks, kept and added up by operation and by worker."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from numadeck.backends.backend import Backend
from numadeck.backends.observing import Counts, Delay, Observation, worked_and_waited

Seconds = NDArray[np.float64]
NO_DELAY = Delay()


class Timings:
    """Each table has a row for each step."""

    def __init__(self, backend: Backend, delay: Delay) -> None:
        self.delay = delay
        self.steps: list[Observation] = []
        self._operations = len(backend.program.operations) + 1
        self._threads = backend.plan.each_part[0].threads

    def wants_times(self) -> bool:
        return True

    def stepped(self, step: Observation) -> None:
        self.steps.append(step)

    @property
    def marks(self) -> list[Counts]:
        return [step.marks for step in self.steps if step.marks is not None]

    def work(self) -> Seconds:
        """By operation, the mean over workers."""
        rows = [self._by_operation(each, worked_and_waited(each)[0]) for each in self.marks]
        return np.array(rows)

    def spans(self) -> Seconds:
        """By operation, with the waiting in it."""
        return np.array(
            [self._by_operation(each, np.add(*worked_and_waited(each))) for each in self.marks]
        )

    def waits(self) -> Seconds:
        """By worker."""
        return np.array([worked_and_waited(each)[1].sum(1) / 1e9 for each in self.marks])

    def lateness(self) -> Seconds:
        """By worker, the part of its waits after its shard's barrier had opened."""
        bounds = list(pairwise(accumulate(self._threads, initial=0)))
        rows = []
        for marks in self.marks:
            shards = [marks[start:stop, :, 2] for start, stop in bounds]
            rows.append(np.concatenate([(left - left.min(0)).sum(1) for left in shards]))
        return np.asarray(np.array(rows) / 1e9, np.float64)

    def _by_operation(self, marks: Counts, times: Counts) -> Seconds:
        sums = np.bincount(marks[..., 0].ravel(), times.ravel(), self._operations)
        return np.asarray(sums / (1e9 * len(marks)), np.float64)


@contextmanager
def timing(backend: Backend, delay: Delay = NO_DELAY) -> Iterator[Timings]:
    timings = Timings(backend, delay)
    backend.observers.add(timings)
    try:
        yield timings
    finally:
        backend.observers.discard(timings)
