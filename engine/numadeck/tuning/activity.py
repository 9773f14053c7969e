"""Turns observed steps into each worker's load, each node's reads and the experts' use."""

import time
from collections import deque
from collections.abc import Sequence

import numpy as np

from numadeck.architectures.program import Program
from numadeck.backends.observing import Delay, Observation, count_choices, worked_and_waited
from numadeck.planning.plan import LoadPlan
from numadeck.planning.step_reads import StepReads
from numadeck.protocol.activity import Activity, ExpertUse, WorkerLoad

_TIMING_INTERVAL_S = 0.04  # With hundreds of workers, timing every step would show.
_MOST_UNREAD = 4096


class ActivityCounter:
    """The experts' counts run on from one call to the next."""

    def __init__(self, plan: LoadPlan, program: Program) -> None:
        self._program = program
        self.reads = StepReads(plan, program)
        self._workers = [(shard.node, cpu) for shard in plan.shards for cpu in shard.cpus]
        # In a divided step, a device's times stand in for theirs.
        self.shows_workers = plan.abilities.places_memory and not plan.parts
        self._counts = count_choices(program, ()).sum(0)

    def count(self, steps: Sequence[Observation]) -> Activity:
        choices = count_choices(self._program, steps)
        self._counts += choices.sum(0)
        read = self.reads.count(steps[-1].lengths, (choices > 0).sum(2).mean(0)).sum(0)
        step_ns = np.mean([step.ended_ns - step.started_ns for step in steps])
        experts = None
        if routings := self._program.routings:
            layers = tuple(op.up.weight.layer or 0 for op in routings)
            tables = self._counts.astype("<u4"), choices[-1] > 0
            experts = ExpertUse(layers, *(table.tobytes() for table in tables))
        rates, nodes = (read / step_ns).tolist(), self.reads.nodes
        on_devices = dict(zip(self.reads.devices, rates[len(nodes) :], strict=True))
        return Activity(
            self._loads(steps), dict(zip(nodes, rates, strict=False)), experts, on_devices
        )

    def _loads(self, steps: Sequence[Observation]) -> tuple[WorkerLoad, ...]:
        totals, whole = np.zeros((2, len(self._workers))), 0
        for step in steps if self.shows_workers else ():
            if step.marks is not None:
                totals += np.sum(worked_and_waited(step.marks), axis=2)
                whole += step.ended_ns - step.started_ns
        if not whole:
            return ()
        pairs = zip(self._workers, (totals.T / whole).tolist(), strict=True)
        return tuple(WorkerLoad(node, cpu, *shares) for (node, cpu), shares in pairs)


class LiveObserver:
    """Only keeps the steps. Another thread counts them, so the model does not wait for that."""

    delay = Delay()

    def __init__(self, plan: LoadPlan, program: Program) -> None:
        self._counter = ActivityCounter(plan, program)
        self._steps: deque[Observation] = deque(maxlen=_MOST_UNREAD)
        # Timing would keep a device from replaying its graphs.
        self._due = 0.0 if self._counter.shows_workers else float("inf")

    def wants_times(self) -> bool:
        if (now := time.monotonic()) < self._due:
            return False
        self._due = now + _TIMING_INTERVAL_S
        return True

    def stepped(self, step: Observation) -> None:
        self._steps.append(step)

    def take(self) -> Activity | None:
        """Since the last call, if there was a step."""
        steps = [self._steps.popleft() for _ in range(len(self._steps))]
        return self._counter.count(steps) if steps else None
