"""Counts of what was served, for the window and for Prometheus."""

import collections
import threading
import time
from collections.abc import Mapping

from msgspec.structs import replace
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from numadeck.protocol.server_report import ServedRequest

_RECENT = 256
_BUCKETS_S = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_TOKENS = {
    "prompt_tokens": "Tokens in prompts.",
    "cached_tokens": "Prompt tokens that the prefix cache already held.",
    "generated_tokens": "Tokens in replies.",
}


class RequestLog:
    def __init__(self) -> None:
        self.tokens = collections.Counter[str]()
        self._statuses = collections.Counter[int]()
        self._recent = collections.deque[ServedRequest](maxlen=_RECENT)
        self._lock = threading.Lock()
        self._registry = own = CollectorRegistry()
        labels = "route", "status", "model"
        self._requests = Counter("numadeck_requests", "Finished requests.", labels, registry=own)
        self._counters = {
            name: Counter(f"numadeck_{name}", meaning, ["model"], registry=own)
            for name, meaning in _TOKENS.items()
        }
        self._seconds, self._first_token = (
            Histogram(f"numadeck_{name}", meaning, ["model"], registry=own, buckets=_BUCKETS_S)
            for name, meaning in (
                ("request_seconds", "Time from a request's arrival to its last byte."),
                (
                    "time_to_first_token_seconds",
                    "Time from a request's arrival to its first token.",
                ),
            )
        )

    def add(self, record: ServedRequest, started: float, label: str = "") -> None:
        """`label` stands for the route in the metrics, if its own name should not."""
        record = replace(record, seconds=time.perf_counter() - started)
        self._requests.labels(label or record.route, record.status, record.model).inc()
        self._seconds.labels(record.model).observe(record.seconds)
        with self._lock:
            self._recent.append(record)
            self._statuses[record.status] += 1
            for name, counter in self._counters.items():
                self.tokens[name] += (count := getattr(record, name))
                counter.labels(record.model).inc(count)

    def note_first_token(self, record: ServedRequest) -> None:
        self._first_token.labels(record.model).observe(time.time() - record.time_s)

    def by_status(self) -> collections.Counter[int]:
        with self._lock:
            return self._statuses.copy()

    def take_recent(self) -> tuple[ServedRequest, ...]:
        with self._lock:
            recent = tuple(self._recent)
            self._recent.clear()
        return recent

    def exposition(self, gauges: Mapping[str, tuple[str, float | Mapping[str, float]]]) -> bytes:
        """Prometheus' text format. `gauges` have a description, and one value or one by model."""
        now = CollectorRegistry()
        for name, (meaning, values) in gauges.items():
            if isinstance(values, Mapping):
                gauge = Gauge(f"numadeck_{name}", meaning, ["model"], registry=now)
                for model, value in values.items():
                    gauge.labels(model).set(value)
            else:
                Gauge(f"numadeck_{name}", meaning, registry=now).set(values)
        return generate_latest(self._registry) + generate_latest(now)
