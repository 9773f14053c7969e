"""One machine's layers of a spread model, run on spans that speak of the whole model."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

import msgspec
import numpy as np

from numadeck.architectures.program import Program
from numadeck.arrays import Floats
from numadeck.backends.backend import Backend
from numadeck.backends.batch import Output, Span, StopFlag
from numadeck.backends.observing import Counts, Delay, Observation
from numadeck.backends.spread.passage import Arrival, Passage, RingError, Stay
from numadeck.monitor import Monitor


class Station:
    def __init__(self, backend: Backend, whole: Program, first_layer: int) -> None:
        self.backend = backend
        self._first_operation = whole.operations_before(first_layer)
        self._pools = [*map(list(whole.caches).index, backend.program.caches)]

    def copy_pages(self, copies: Iterable[tuple[int, int, int]]) -> None:
        for pool, source, target in copies:
            if pool in self._pools:
                self.backend.copy_page(self._pools.index(pool), source, target)

    def run(
        self,
        passage: Passage,
        spans: Sequence[Span],
        arrival: Arrival,
        stop: StopFlag | None,
        monitor: Monitor | None,
    ) -> tuple[list[Output], Observation | None]:
        """The observation's marks count from the arrival, and the whole model's operations."""
        backend, first = self.backend, self._first_operation
        own = [replace(span, pages=[span.pages[pool] for pool in self._pools]) for span in spans]
        if backend.program.vocabulary is None:
            ends = np.cumsum([len(span.inputs) for span in own])
            width = backend.program.width(backend.program.inputs)
            if arrival.rows.size != ends[-1] * width:
                raise RingError("a message has the wrong number of values")
            for span, rows in zip(
                own, np.split(arrival.rows.reshape(-1, width), ends), strict=False
            ):
                span.inputs = rows
        if not passage.is_watched:
            return backend.run(own, stop, monitor), None

        count = len(backend.program.operations) + (backend.program.head is not None)
        delay = passage.delay
        if delay.operation >= 0:
            is_here = 0 <= delay.operation - first < count
            delay = delay._replace(operation=delay.operation - first) if is_here else Delay()
        backend.observers.add(witness := _Witness(passage.is_timed, delay))
        try:
            outputs = backend.run(own, stop, monitor)
        finally:
            backend.observers.discard(witness)
        seen = witness.steps[-1]
        if seen.marks is not None:
            waited_ns = seen.started_ns - arrival.arrived_ns
            seen.marks = seen.marks + np.array((first, waited_ns, waited_ns))
            seen.marks[..., 0].clip(max=first + count - 1, out=seen.marks[..., 0])
        return outputs, seen

    def pass_on(self, arrival: Arrival, monitor: Monitor | None) -> tuple[bytes, Floats]:
        """A host's whole turn: what it sends to the next machine."""
        passage = Passage.read(arrival.note)
        spans = [Span(**msgspec.structs.asdict(each), wants_hidden=True) for each in passage.spans]
        # Without a head, the rows only tell a device whether this is a decoding step.
        for span in () if self.backend.plan.abilities.accelerates else spans:
            span.logit_rows = ()
        self.copy_pages(passage.copies)
        outputs, seen = self.run(passage, spans, arrival, None, monitor)
        rows = np.concatenate([each.hidden for each in outputs if each.hidden is not None])
        stay = Stay(0)
        if seen:
            stay.choices = seen.choices.tobytes()
            stay.marks = [] if seen.marks is None else _mean_worker(seen.marks).tolist()
        stay.nanoseconds = time.perf_counter_ns() - arrival.arrived_ns
        passage.stays.append(stay)
        return passage.write(), rows


class _Witness:
    def __init__(self, is_timed: bool, delay: Delay) -> None:
        self._is_timed, self.delay = is_timed, delay
        self.steps: list[Observation] = []

    def wants_times(self) -> bool:
        return self._is_timed

    def stepped(self, step: Observation) -> None:
        self.steps.append(step)


def _mean_worker(marks: Counts) -> Counts:
    return np.asarray(marks.sum(0) // len(marks))
