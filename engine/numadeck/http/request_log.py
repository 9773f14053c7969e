"""Counts of what was served, for the window and for Prometheus."""

import threading
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from numadeck.protocol.server_report import ServedRequest

_RECENT = 256
_BUCKETS_S = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, float("inf"))


class RequestLog:
    def __init__(self) -> None:
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.generated_tokens = 0
        self._requests: Counter[tuple[str, int]] = Counter()
        self._within = dict.fromkeys(_BUCKETS_S, 0)
        self._seconds = 0.0
        self._recent: deque[ServedRequest] = deque(maxlen=_RECENT)
        self._lock = threading.Lock()

    def add(self, record: ServedRequest, started: float, label: str = "") -> None:
        """`label` stands for the route in the metrics, if its own name should not."""
        record = replace(record, seconds=time.perf_counter() - started)
        with self._lock:
            self._recent.append(record)
            self._requests[label or record.route, record.status] += 1
            self.prompt_tokens += record.prompt_tokens
            self.cached_tokens += record.cached_tokens
            self.generated_tokens += record.generated_tokens
            self._seconds += record.seconds
            for bound in _BUCKETS_S:
                self._within[bound] += record.seconds <= bound

    def by_status(self) -> Counter[int]:
        counts: Counter[int] = Counter()
        with self._lock:
            for (_, status), count in self._requests.items():
                counts[status] += count
        return counts

    def take_recent(self) -> tuple[ServedRequest, ...]:
        with self._lock:
            recent = tuple(self._recent)
            self._recent.clear()
        return recent

    def exposition(self, gauges: Mapping[str, tuple[str, float]]) -> str:
        """Prometheus' text format. `gauges` are by name: a description and a value."""
        with self._lock:
            lines = [*self._counters(), *self._histogram()]
        for name, (meaning, value) in gauges.items():
            lines += _metric(name, "gauge", meaning, {"": value})
        return "\n".join(lines) + "\n"

    def _counters(self) -> Iterator[str]:
        requests = {
            f'{{route="{route}",status="{status}"}}': count
            for (route, status), count in self._requests.items()
        }
        yield from _metric("requests_total", "counter", "Finished requests.", requests)
        for name, meaning in (
            ("prompt_tokens", "Tokens in prompts."),
            ("cached_tokens", "Prompt tokens that the prefix cache already held."),
            ("generated_tokens", "Tokens in replies."),
        ):
            yield from _metric(f"{name}_total", "counter", meaning, {"": getattr(self, name)})

    def _histogram(self) -> Iterator[str]:
        samples: dict[str, float] = {
            f'_bucket{{le="{bound:g}"}}'.replace("inf", "+Inf"): count
            for bound, count in self._within.items()
        }
        samples |= {"_sum": self._seconds, "_count": self._requests.total()}
        meaning = "Time from a request's arrival to its last byte."
        return _metric("request_seconds", "histogram", meaning, samples)


def _metric(name: str, kind: str, meaning: str, samples: Mapping[str, float]) -> Iterator[str]:
    yield f"# HELP numadeck_{name} {meaning}"
    yield f"# TYPE numadeck_{name} {kind}"
    for suffix, value in samples.items():
        yield f"numadeck_{name}{suffix} {value}"
