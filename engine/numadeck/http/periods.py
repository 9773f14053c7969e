"""What was served, for the history: one run for each model that a server answers with."""

import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from numadeck.monitor import Monitor
from numadeck.protocol.preview import LoadFacts, Preview
from numadeck.protocol.runs import Run
from numadeck.protocol.server_report import ServedRequest
from numadeck.runtime.runner import Runner
from numadeck.tuning.recording import Recorder

_SAVE_EVERY_S = 5.0
_SAMPLES = 1024


@dataclass
class _Period:
    preview: Preview
    facts: LoadFacts  # Tells one load from the next, without keeping a model alive.
    runner: weakref.ref[Runner]
    totals: Counter[str] = field(default_factory=Counter)
    rates: deque[float] = field(default_factory=lambda: deque(maxlen=_SAMPLES))
    saved_requests: int = 0
    recorder: Recorder | None = None


class Periods:
    """Requests only add to totals here, so that none waits for the disk."""

    def __init__(self) -> None:
        self._periods: list[_Period] = []
        self._due = 0.0
        self._lock = threading.Lock()

    def add(self, runner: Runner, request: ServedRequest) -> None:
        with self._lock:
            period = next((each for each in self._periods if each.facts is runner.facts), None)
            if period is None:
                period = _Period(runner.preview, runner.facts, weakref.ref(runner))
                self._periods.append(period)
            period.totals.update(
                requests=1,
                prompt_tokens=request.prompt_tokens,
                cached_tokens=request.cached_tokens,
                generated_tokens=request.generated_tokens,
            )
            if request.decode_tps:
                period.rates.append(request.decode_tps)

    def save(
        self, monitor: Monitor, on_saved: Callable[[Run], None] | None = None, *, now: bool = False
    ) -> None:
        """Bring the history up to date, every few seconds or `now`. For one thread at a time."""
        if not now and time.monotonic() < self._due:
            return
        with self._lock:
            changed = [
                (period, period.totals.copy(), tuple(period.rates))
                for period in self._periods
                if period.totals["requests"] > period.saved_requests
            ]
            self._periods = [period for period in self._periods if period.runner()]
        for period, totals, rates in changed:
            period.recorder = period.recorder or Recorder(monitor, on_saved)
            period.recorder.served(period.preview, period.facts.isa, totals, rates)
            period.saved_requests = totals["requests"]
            self._due = time.monotonic() + _SAVE_EVERY_S
