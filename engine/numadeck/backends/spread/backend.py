"""Sends each step through the hosts, and ends it here with the last layers and the head."""

import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from msgspec import structs

from numadeck.arrays import Floats
from numadeck.backends.backend import Backend, Finish, LoadRequest
from numadeck.backends.batch import Output, Span, StopFlag, begin_observing
from numadeck.backends.observing import Observation, Observer, end_to_end
from numadeck.backends.spread.circuit import Circuit
from numadeck.backends.spread.passage import Arrival, Passage, RingError, SpanNote, Stay
from numadeck.backends.spread.station import Station
from numadeck.errors import CancelledError, NumadeckError
from numadeck.monitor import Monitor
from numadeck.planning.placement import Placement, Residency
from numadeck.protocol.hosts import HostSample

_MOST_UNSAMPLED = 4096
_NOWHERE = Residency({}, {}, 0)
_NOTHING_PLACED = Placement(
    True,
    "torch places this machine's memory itself.",
    False,
    _NOWHERE,
    _NOWHERE,
    _NOWHERE,
    (),
    (),
    (),
)


@dataclass(frozen=True, slots=True, eq=False)
class _Flight:
    passage: Passage
    spans: Sequence[Span]
    observers: Sequence[Observer]
    observation: Observation | None
    sent_ns: int


class SpreadBackend(Backend):
    """Every machine sees the steps, and the copies of pages between them, in the same order."""

    def __init__(
        self,
        request: LoadRequest,
        monitor: Monitor,
        make_circuit: Callable[[LoadRequest], Circuit],
        make_backend: Callable[[LoadRequest, Monitor], Backend],
    ) -> None:
        super().__init__(request)
        self.overlap, share = len(self.plan.shares), self.plan.shares[-1]
        self._flights: deque[_Flight] = deque()
        self._copies: list[tuple[int, int, int]] = []
        self._number = 0
        # Of each step: every machine's stay, then the links.
        self._times: deque[list[int]] = deque(maxlen=_MOST_UNSAMPLED)
        self._circuit = circuit = make_circuit(request)
        self._let_go = weakref.finalize(self, circuit.close)  # Also as the interpreter ends.
        section, own = self.program.section(share.start, share.stop), None
        try:
            attentive = circuit.open(monitor)
            own = make_backend(replace(request, program=section, plan=share.plan), attentive)
            circuit.await_hosts(monitor)
        except BaseException:
            self._let_go()
            if own:
                own.close()
            raise
        self._own, self._station = own, Station(own, self.program, share.start)
        self.isa, self.compile_mode = own.isa, own.compile_mode
        self.binding_problem, self.pinning_problem = own.binding_problem, own.pinning_problem
        self.compile_seconds = own.compile_seconds

    @property
    def failure(self) -> NumadeckError | None:
        return self._circuit.failure

    @property
    def fast_paths(self) -> tuple[str, ...]:
        return self._own.fast_paths

    def adopt_thread(self) -> AbstractContextManager[object]:
        return self._own.adopt_thread()

    def copy_page(self, pool: int, source: int, target: int) -> None:
        self._copies.append((pool, source, target))

    def multiply(self, weight: str, inputs: Floats) -> Floats:
        return self._own.multiply(weight, inputs)

    def prove_placement(self) -> Placement:
        own = self._own.prove_placement() if self.plan.placed_part else _NOTHING_PLACED
        hosts = self._circuit.prove()
        problems = (f"{host}: {text}" for host, each in hosts.items() for text in each.problems)
        return structs.replace(
            own,
            proven=own.proven and all(each.proven for each in hosts.values()),
            problems=(*own.problems, *problems),
            hosts=hosts,
        )

    def sample_hosts(self) -> tuple[HostSample, ...]:
        samples = self._circuit.samples()
        times = [self._times.popleft() for _ in range(len(self._times))]
        if not times:
            return tuple(samples)
        *stays, links_s = (np.mean(times, 0) / 1e9).tolist()
        by_host = dict(zip((share.host for share in self.plan.shares), stays, strict=True))
        shared = {"links_s": links_s, "last_s": stays[-1]}
        return tuple(structs.replace(e, step_s=by_host[e.host], **shared) for e in samples)

    def close(self) -> None:
        self._let_go()
        self._own.close()

    def run(
        self, spans: Sequence[Span], stop: StopFlag | None = None, monitor: Monitor | None = None
    ) -> list[Output]:
        return self.begin(spans)(stop, monitor)

    def begin(self, spans: Sequence[Span]) -> Finish:
        observers, program = tuple(self.observers), self.program
        seen = begin_observing(program, spans, observers) if observers else None
        self._number += 1
        passage = Passage(self._number, self._copies, [SpanNote.of(span) for span in spans])
        if seen:
            passage.is_watched, passage.is_timed, passage.delay = True, seen.is_timed, seen.delay
        note, tokens = passage.write(), sum(len(span.inputs) for span in spans)
        self._flights.append(
            flight := _Flight(passage, spans, observers, seen, time.perf_counter_ns())
        )
        self._copies = []
        self._circuit.send(note, 4 * tokens * program.width(program.carried))
        return partial(self._finish, flight)

    def _finish(
        self, flight: _Flight, stop: StopFlag | None, monitor: Monitor | None
    ) -> list[Output]:
        assert flight in self._flights, "steps finish in the order in which they began"
        try:
            stays, arrival = self._await(flight, stop, monitor)
            began_ns = time.perf_counter_ns()
            outputs, own = self._station.run(flight.passage, flight.spans, arrival, stop, monitor)
        except RingError as error:
            self._circuit.refuse(error)
        self.compile_mode, self.compile_seconds = self._own.compile_mode, self._own.compile_seconds
        stayed = [stay.nanoseconds for stay in stays]
        links_ns = max(0, arrival.arrived_ns - flight.sent_ns - sum(stayed))
        self._times.append([*stayed, time.perf_counter_ns() - began_ns, links_ns])
        if (whole := flight.observation) and own:
            _join(whole, stays, own, flight.sent_ns - whole.started_ns, links_ns)
            for observer in flight.observers:
                observer.stepped(whole)
        return outputs

    def _await(
        self, flight: _Flight, stop: StopFlag | None, monitor: Monitor | None
    ) -> tuple[list[Stay], Arrival]:
        """Of earlier steps that were given up, only the copies of pages count."""
        while True:
            if stop and stop.is_set:
                raise CancelledError
            if monitor:
                monitor.check()
            if arrival := self._circuit.receive():
                oldest, passage = self._flights.popleft(), Passage.read(arrival.note)
                if (passage.number, len(passage.stays)) != (
                    oldest.passage.number,
                    self.overlap - 1,
                ):
                    raise RingError("a step has come out of turn")
                self._station.copy_pages(oldest.passage.copies)
                if oldest is flight:
                    return passage.stays, arrival


def _join(
    whole: Observation, stays: Sequence[Stay], own: Observation, sent_ns: int, links_ns: int
) -> None:
    """The machines' clocks differ, so only the links' total is known. Each gets an equal part."""
    whole.ended_ns = time.perf_counter_ns()
    chosen = [np.frombuffer(stay.choices, np.int32) for stay in stays]
    whole.choices[:] = np.concatenate([*chosen, own.choices])
    if own.marks is None:
        return
    link_ns, now = links_ns // (len(stays) + 1), sent_ns
    legs, links = [np.array([[(0, 0, now)]])], []
    for marks, stay_ns in [*(([e.marks], e.nanoseconds) for e in stays), (own.marks, 0)]:
        links.append((now, now := now + link_ns))
        legs.append(np.array(marks) + np.array((0, now, now)))
        now += stay_ns
    whole.marks, whole.links = end_to_end(legs), tuple(links)
