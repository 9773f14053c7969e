"""Joins what the parts of a divided model saw of one step."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from numadeck.architectures.dividing import Divided, Visit
from numadeck.architectures.operations import RouteExperts
from numadeck.architectures.program import Program
from numadeck.backends.observing import Counts, Delay, Observation, end_to_end
from numadeck.backends.torch.transfers import to_host


class JoinedObservation:
    """The workers are the host's. While a device runs, its times stand in for each of theirs."""

    def __init__(self, whole: Observation | None, program: Program, divided: Divided) -> None:
        self._whole, self._program, self._parts = whole, program, divided.parts
        self._own: dict[int, Observation] = {}
        self._marks: list[Counts] = []
        self._visitors: dict[int, Tensor] = {}

    def of_part(self, at: int) -> Observation | None:
        if (whole := self._whole) is None:
            return None
        part, delay = self._parts[at], whole.delay
        places = self._places(at) if part.program.outputs else list(part.places)
        if delay.operation in places:
            # An operation that is divided is delayed once, where its experts are.
            own = places.index(delay.operation)
            is_beside = any(delay.operation in each.places for each in self._parts[:at])
            delay = Delay() if is_beside else delay._replace(operation=own)
        elif delay.operation >= 0:
            delay = Delay()
        visits = whole.tokens * sum(op.routing.top_k for op in part.program.routings)
        self._own[at] = replace(whole, choices=np.zeros(visits, np.int32), delay=delay)
        return self._own[at]

    def note_leg(self, visit: Visit, started_ns: int | None) -> None:
        """The host counts from the start of its leg, and a device from that of the step."""
        if not (whole := self._whole) or (own := self._own[visit.part].marks) is None:
            return
        marks, first = own.copy(), self._parts[visit.part].program.legs[visit.leg].start
        marks[:, 0, 0] = first
        marks[..., 0] = np.array(self._places(visit.part))[marks[..., 0]]
        marks[..., 1:] += 0 if started_ns is None else started_ns - whole.started_ns
        self._marks.append(marks)

    def note_visitors(self, visit: Visit, chosen: Tensor) -> None:
        part = self._parts[visit.part]
        if self._whole:
            self._visitors[part.places[part.program.legs[visit.leg].start]] = chosen

    def finish(self) -> None:
        if (whole := self._whole) is None:
            return
        chosen = {}
        for at, part in enumerate(self._parts):
            rest = self._own[at].choices
            for place, op in zip(part.places, part.program.operations, strict=True):
                if isinstance(op, RouteExperts):
                    chosen[place], rest = np.split(rest, [whole.tokens * op.routing.top_k])
        chosen |= {place: to_host(own)[0].ravel() for place, own in self._visitors.items()}
        if chosen:
            whole.choices[:] = np.concatenate([chosen[place] for place in sorted(chosen)])
        if self._marks:
            whole.marks = end_to_end(self._marks)

    def _places(self, at: int) -> list[int]:
        return [*self._parts[at].places, len(self._program.operations)]
