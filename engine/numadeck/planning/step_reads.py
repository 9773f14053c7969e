"""The bytes that a step has read, by operation and node, given the experts that it chose."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from numadeck.architectures.operations import Embed, RouteExperts
from numadeck.architectures.program import Program, weights_in
from numadeck.architectures.recurrent import Recurrent
from numadeck.planning import footprint
from numadeck.planning.plan import LoadPlan
from numadeck.planning.traffic import cache_readings, matrix_reads, page_reads, routers_of


class StepReads:
    def __init__(self, plan: LoadPlan, program: Program) -> None:
        self._plan, self._program = plan, program
        self.nodes = sorted({shard.memory_node for shard in plan.shards})
        self._homes = [self.nodes.index(shard.memory_node) for shard in plan.shards]
        self._readings = list(cache_readings(program))
        operations, routers = (*program.operations, program.head), routers_of(program)
        self._routed = [at for at, op in enumerate(operations) if isinstance(op, RouteExperts)]
        self._always, self._each_expert, self._state = np.zeros(
            (3, len(operations), len(self.nodes))
        )
        planned = {weight.name: weight for weight in plan.weights}
        threads = tuple(len(shard.cpus) for shard in plan.shards)
        for at, op in enumerate(operations):
            stacks = op.stacks if isinstance(op, RouteExperts) else ()
            for weight in () if isinstance(op, Embed) else weights_in(op):
                table, count = (
                    (self._each_expert, 1) if weight in stacks else (self._always, weight.count)
                )
                for _, node, size in matrix_reads(plan, weight, planned[weight.name], routers):
                    table[at, self.nodes.index(node)] += count * size
            if isinstance(op, Recurrent):
                parts = footprint.state_parts(op.state, threads)
                np.add.at(self._state[at], self._homes, 4 * op.state.values * np.array(parts))

    def count(self, lengths: Sequence[int], experts: NDArray[np.float64]) -> NDArray[np.float64]:
        """[operation, node], the head last. `experts` is how many each routing had to read."""
        reads: NDArray[np.float64] = self._always + len(lengths) * self._state
        reads[self._routed] += self._each_expert[self._routed] * experts[:, None]
        # Pages are counted once, at the mean length: a step may have hundreds of spans.
        length = max(1, sum(lengths) // len(lengths))
        by_reading = {reading: np.zeros(len(self.nodes)) for _, reading in self._readings}
        for reading, sizes in by_reading.items():
            for shard, size in page_reads(self._plan, self._program, reading, length).items():
                sizes[self._homes[shard]] += size * len(lengths)
        for at, reading in self._readings:
            reads[at] += by_reading[reading]
        return reads
