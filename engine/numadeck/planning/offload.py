"""Chooses which layers, and whose experts, run on each GPU and on the NUMA nodes."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from numadeck.architectures.dividing import layer_places
from numadeck.architectures.operations import Embed, RouteExperts
from numadeck.architectures.program import weights_in
from numadeck.planning.balancing import least
from numadeck.planning.cache import layer_cache_bytes
from numadeck.planning.executors.executor import Assignment
from numadeck.planning.plan import LoadPlan
from numadeck.settings import Settings
from numadeck.settings.kinds import Layers

STREAMED_CHUNK = 32 << 20  # Bytes of experts that cross at a time, unless one matrix has more.
_REPACKING = 12  # Times a chunk's bytes, that rearranging it takes for a moment.
# What Auto leaves of a GPU, for graphs, libraries' work space and fragments.
_LEAST_MARGIN, _MARGIN = 384 << 20, 0.03
_BOUNDLESS = 1 << 60
HOST_OWNER = -1


class Division(NamedTuple):
    first: int  # The layers before this one run natively.
    cpu_experts: int  # Counts the layers that have experts, from the first.
    streams: bool = False


class Offload:
    """Reckons any division from the plan that has everything on one GPU."""

    def __init__(self, work: Assignment, whole: LoadPlan, spare: Mapping[str, int]) -> None:
        """`spare` has, by device, the bytes that it will have beyond those free now."""
        program, self._work, self._whole = work.program, work, whole
        self.layers = len(program.layers)
        self._cuts = [*program.cuts(), self.layers]
        self._rooms = [
            _BOUNDLESS
            if each.free_bytes is None
            else min(each.free_bytes + spare.get(each.name, 0), each.cap_bytes or _BOUNDLESS)
            for each in work.device.each
        ]
        sizes = {each.name: sum(each.shard_bytes) for each in whole.weights}

        def size(part: object) -> int:
            return sum(sizes[each.name] for each in set(weights_in(part)))

        self._experts = [
            size(tuple((op.gate, op.up, op.down) for op in layer if isinstance(op, RouteExperts)))
            for layer in program.layers
        ]
        self.expert_layers = [at for at, own in enumerate(self._experts) if own]
        self._rest = [
            size(layer) - experts + layer_cache_bytes(work, whole, at)
            for at, (layer, experts) in enumerate(zip(program.layers, self._experts, strict=True))
        ]
        head = program.head.linear.weight if program.head else None
        self._is_tied = any(isinstance(op, Embed) and op.table is head for op in program.prologue)
        ending = size((program.epilogue, program.head, program.loose_weights))
        both = size((program.prologue, program.epilogue, program.head, program.loose_weights))
        self._beginning, self._ending = (0, both) if self._is_tied else (both - ending, ending)
        # Parts add buffers of their own, for what crosses.
        self._scratch = sum(whole.scratch_bytes) + 32 * whole.batch * program.hidden_size

    def choose(self) -> Division:
        """What the settings ask for, with the most on the GPUs that fits where they are silent."""
        settings, most = self._work.settings, len(self.expert_layers)
        firsts, counts = self._cuts, list(range(most + 1))
        if (asked := _count(settings.device_layers, self.layers)) is not None:
            firsts = [self._cuts[bisect_left(self._cuts, self.layers - asked)]]
        if (asked := _count(settings.cpu_experts, most)) is not None:
            counts = [asked]
        options = [self._settled(firsts[0], count) for count in counts]
        options += [self._settled(first, counts[-1]) for first in firsts[1:]]
        # Dividing gains no room where the GPU's memory is the host's.
        if self._work.device.is_unified or self._fits(options[0], margin=False):
            return self._streaming(options[0]) or options[0]
        chosen = next((each for each in options if self._fits(each)), options[-1])
        roomier = (self._streaming(each) for each in options if each.first == chosen.first)
        return next(filter(None, roomier), chosen)

    def notches(self) -> Iterator[Division]:
        """From all layers on the CPU to everything on the GPUs."""
        most = len(self.expert_layers)
        divisions = [Division(first, most) for first in reversed(self._cuts)]
        divisions += [Division(0, count) for count in reversed(range(most))]
        return (self._streaming(each) or each for each in divisions)

    def has_host(self, division: Division) -> bool:
        return bool(division.first or division.cpu_experts)

    def owners(self, division: Division) -> list[int]:
        """For each operation and then the head: the place of its GPU, or `HOST_OWNER`."""
        program, last = self._work.program, len(self._rooms) - 1
        homes, away = self._spread(division), set(self.expert_layers[: division.cpu_experts])
        beginning = HOST_OWNER if self.has_host(division) else [*homes, last][0]
        by_layer = [last if self._is_tied else beginning, *homes, last]
        owners = [
            HOST_OWNER if isinstance(op, RouteExperts) and layer in away else by_layer[layer + 1]
            for op, layer in zip(program.operations, layer_places(program), strict=True)
        ]
        return [*owners, last]

    def needs(self, division: Division) -> tuple[int, int, bool]:
        """Bytes on the GPUs and on the host, and whether the former fit."""
        costs, has_host = self._costs(division), self.has_host(division)
        on_gpus = sum(costs) + self._ending + self._beginning * (not has_host)
        whole = sum(self._rest) + sum(self._experts) + self._beginning + self._ending
        overhead = len(self._rooms) * self._overhead(division)
        return on_gpus + overhead, whole - on_gpus, self._fits(division, margin=False)

    def stream_bytes(self, division: Division) -> int:
        """One layer's experts compute while the next one's arrive."""
        if not division.streams:
            return 0
        largest = max(self._experts, default=0)
        chunk = max([STREAMED_CHUNK, *(largest // op.count for op in self._work.program.routings)])
        return 2 * largest + _REPACKING * min(chunk, largest)

    def _settled(self, first: int, count: int) -> Division:
        return Division(first, max(count, bisect_left(self.expert_layers, first)))

    def _streaming(self, division: Division) -> Division | None:
        """The same with room for visiting experts, if that can be of use and fits."""
        has_visitors = division.cpu_experts > bisect_left(self.expert_layers, division.first)
        is_of_use = self._whole.batch > Settings().batch and not self._work.device.is_unified
        streaming = division._replace(streams=True)
        return streaming if has_visitors and is_of_use and self._fits(streaming) else None

    def _fits(self, division: Division, *, margin: bool = True) -> bool:
        margins = (margin * max(_LEAST_MARGIN, _MARGIN * room) for room in self._rooms)
        rooms = [room - own for room, own in zip(self._rooms, margins, strict=True)]
        return self._fill(division, rooms)[1]

    def _spread(self, division: Division) -> list[int]:
        """Each layer's owner, with the GPUs filled to the same share."""
        rooms = self._rooms

        def fill(share: float) -> tuple[list[int], bool]:
            return self._fill(division, [share * room for room in rooms])

        most = 1.0 + len(rooms) * self.needs(division)[0] / max(1, min(rooms))
        return fill(least(lambda share: fill(share)[1], 0.0, most) if len(rooms) > 1 else most)[0]

    def _fill(self, division: Division, rooms: list[float]) -> tuple[list[int], bool]:
        """From the last layer and the last GPU. The first GPU takes whatever is left."""
        costs, homes = self._costs(division), [HOST_OWNER] * self.layers
        rooms = [room - self._overhead(division) for room in rooms]
        gpu, stop = len(rooms) - 1, self.layers
        rooms[gpu] -= self._ending
        for start in (cut for cut in reversed(self._cuts[:-1]) if cut >= division.first):
            cost = sum(costs[start:stop])
            cost += self._beginning * (start == 0 and not self.has_host(division))
            while gpu and cost > rooms[gpu]:
                gpu -= 1
            rooms[gpu] -= cost
            homes[start:stop], stop = [gpu] * (stop - start), start
        return homes, min(rooms[gpu], rooms[-1]) >= 0

    def _costs(self, division: Division) -> list[int]:
        """Of each layer, on its GPU."""
        away = set(self.expert_layers[: division.cpu_experts])
        return [
            0 if at < division.first else rest + experts * (at not in away)
            for at, (rest, experts) in enumerate(zip(self._rest, self._experts, strict=True))
        ]

    def _overhead(self, division: Division) -> int:
        return self._scratch + self.stream_bytes(division)


def _count(asked: Layers | None, most: int) -> int | None:
    return None if asked is None else most if asked == "all" else min(asked, most)
