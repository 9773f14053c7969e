"""The engine's samples, kept as bounded series for the charts."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from numadeck.protocol.events import Sample

_MOST_POINTS = 480
_MOST_MARKS = 24
_LONGEST_INTERVAL_S = 0.3


class MemoryPoint(NamedTuple):
    time_s: float
    node_bytes: dict[int, int]
    device_bytes: dict[str, int]
    utilization: float | None  # Of the busiest device.
    host_bytes: dict[str, int]  # In each host's nodes and devices together.


class WorkPoint(NamedTuple):
    """One interval, on a clock that runs only while the model works."""

    start_s: float
    end_s: float
    run: int
    decode_tps: float | None
    prefill_tps: float | None
    acceptance: float | None
    reply_tps: dict[int, float]  # Each user's part of `decode_tps`; empty for one alone.


class Mark(NamedTuple):
    time_s: float
    label: str


class Telemetry:
    """The memory series begins with the first mark. Its clock is ours, as engines come and go."""

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self._origin: float | None = None
        self._run = 0
        self._latest_at = 0.0
        self.model_start_s = 0.0  # Where the loaded model's work begins, on the work clock.
        self.latest: Sample | None = None
        self.memory: deque[MemoryPoint] = deque(maxlen=_MOST_POINTS)
        self.work: deque[WorkPoint] = deque(maxlen=_MOST_POINTS)
        self.marks: deque[Mark] = deque(maxlen=_MOST_MARKS)

    def mark(self, label: str) -> None:
        if self._origin is None:
            self._origin = self._latest_at if self.latest else self._now()
            if self.latest:
                self._add_memory(self.latest, 0)
        self._run += 1
        self.marks.append(Mark(self._now() - self._origin, label))

    def begin_model(self) -> None:
        self.model_start_s = self._worked_s()

    def clear_work(self) -> None:
        self.work.clear()
        self.model_start_s = 0.0

    def add(self, sample: Sample) -> bool:
        """Keep a sample, and say whether it shows anything new."""
        previous, self.latest, self._latest_at = self.latest, sample, self._now()
        worked = bool(sample.decode_tps or sample.prefill_tps)
        if worked:
            start = self._worked_s()
            interval = abs(sample.time_s - previous.time_s) if previous else _LONGEST_INTERVAL_S
            rates = sample.decode_tps, sample.prefill_tps, sample.acceptance
            shares = sample.reply_tps if is_shared(sample.replies) else {}
            end = start + max(min(interval, _LONGEST_INTERVAL_S), sample.work_s)
            self.work.append(WorkPoint(start, end, self._run, *rates, shares))
        if self._origin is None:
            return previous is None or not _is_close(previous.resident_bytes, sample.resident_bytes)
        return self._add_memory(sample, self._now() - self._origin) or worked

    def _worked_s(self) -> float:
        return self.work[-1].end_s if self.work else 0.0

    def _add_memory(self, sample: Sample, time_s: float) -> bool:
        reserved = {each.name: each.reserved_bytes for each in sample.devices}
        loads = (each.utilization for each in sample.devices if each.utilization is not None)
        hosts = {each.host: each.total_bytes for each in sample.hosts}
        point = MemoryPoint(time_s, sample.node_bytes, reserved, max(loads, default=None), hosts)
        # A level stretch needs only its two ends.
        is_level = len(self.memory) > 1 and all(
            _is_level(self.memory[at], point) for at in (-2, -1)
        )
        if is_level:
            self.memory.pop()
        self.memory.append(point)
        return not is_level


def is_shared(replies: float) -> bool:
    return round(replies, 1) > 1


def _is_close(first: int, second: int) -> bool:
    return abs(first - second) <= max(1 << 20, first // 500)


def _is_level(first: MemoryPoint, second: MemoryPoint) -> bool:
    return (
        first.utilization == second.utilization
        and first.host_bytes.keys() == second.host_bytes.keys()
        and all(
            _is_close((first.device_bytes | first.host_bytes).get(name, 0), size)
            for name, size in (second.device_bytes | second.host_bytes).items()
        )
        and all(
            _is_close(size, second.node_bytes.get(node, 0))
            for node, size in first.node_bytes.items()
        )
    )
