"""Times a step's operations. torch does not show its threads, so they count as one worker."""

import time

import numpy as np
import torch

from numadeck.backends.observing import Counts, Observation


class Stopwatch:
    """On an accelerator it records events, so that the host need not wait for each operation."""

    def __init__(self, observation: Observation, device: torch.device) -> None:
        self._observation = observation
        self._device = device
        self._ends: list[tuple[int, int, torch.Event | None]] = []
        self._mark(0)

    def ended(self, operation: int) -> None:
        delay = self._observation.delay
        if delay.nanoseconds and delay.operation in (-1, operation):
            time.sleep(delay.nanoseconds / 1e9)
        self._mark(operation)

    def marks(self) -> Counts:
        """Waits for the operations so far."""
        _, began, first = self._ends[0]
        rows: list[tuple[int, int, int]] = []
        for operation, at, event in self._ends:
            if first and event:
                event.synchronize()
                at = began + round(1e6 * first.elapsed_time(event))
            rows.append((operation, at if rows else 0, at))
        return np.array([rows], np.int64)

    def _mark(self, operation: int) -> None:
        event = None
        if self._device.type != "cpu":
            event = torch.Event(self._device, enable_timing=True)
            event.record()
        self._ends.append((operation, time.perf_counter_ns() - self._observation.started_ns, event))
