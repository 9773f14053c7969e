"""The bytes that a step has read, by operation and node, given the experts that it chose."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from numadeck.architectures.operations import Embed, RouteExperts
from numadeck.architectures.program import Program, weights_in
from numadeck.architectures.recurrent import Recurrent
from numadeck.planning import footprint
from numadeck.planning.parts import with_programs
from numadeck.planning.plan import LoadPlan
from numadeck.planning.traffic import cache_readings, matrix_reads, page_reads, routers_of


class StepReads:
    def __init__(self, plan: LoadPlan, program: Program) -> None:
        self._operations, self._parts = len(program.operations), []
        routed = [at for at, op in enumerate(program.operations) if isinstance(op, RouteExperts)]
        hosted = plan.placed_part or plan
        is_hosted = plan.placed_part or not plan.parts
        self.nodes = sorted({shard.memory_node for shard in hosted.shards}) if is_hosted else []
        # The other memories: those of a divided plan's torch parts, and of its hosts.
        self.devices = [part.label for part in plan.parts if not part.placed_part]
        for own, part in with_programs(plan, program):
            pairs = zip(part.places, part.program.operations, strict=True)
            routings = [routed.index(at) for at, op in pairs if isinstance(op, RouteExperts)]
            column = (
                self.devices.index(own.label) + len(self.nodes) if own.label in self.devices else 0
            )
            places = [*part.places, self._operations]
            self._parts.append((_PartReads(own, part.program), places, routings, column))

    def count(self, lengths: Sequence[int], experts: NDArray[np.float64]) -> NDArray[np.float64]:
        """[operation, nodes and then devices], the head last.

        `experts` is how many each routing had to read.
        """
        reads = np.zeros((self._operations + 1, len(self.nodes) + len(self.devices)))
        for part, places, routings, column in self._parts:
            own = part.count(lengths, experts[routings])
            if column >= len(self.nodes):  # A host's nodes count as one memory.
                own = own.sum(1, keepdims=True)
            np.add.at(reads[:, column : column + own.shape[1]], places, own)
        return reads


class _PartReads:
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
        for at, op in enumerate(operations):
            stacks = op.stacks if isinstance(op, RouteExperts) else ()
            for weight in () if isinstance(op, Embed) else weights_in(op):
                table, count = (
                    (self._each_expert, 1) if weight in stacks else (self._always, weight.count)
                )
                for _, node, size in matrix_reads(plan, weight, planned[weight.name], routers):
                    table[at, self.nodes.index(node)] += count * size
            if isinstance(op, Recurrent):
                parts = footprint.state_parts(op.state, plan.threads)
                np.add.at(self._state[at], self._homes, 4 * op.state.values * np.array(parts))

    def count(self, lengths: Sequence[int], experts: NDArray[np.float64]) -> NDArray[np.float64]:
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
