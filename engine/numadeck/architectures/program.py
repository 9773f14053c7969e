"""A model as the backends see it: operations and weights, with no family names."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache, cached_property
from operator import attrgetter
from typing import Protocol, TypeVar, cast

from numadeck.architectures import operations as ops
from numadeck.architectures.lookups import Lookup
from numadeck.architectures.operations import HIDDEN, Attend, Embed, Linear, PagedCache
from numadeck.architectures.recurrent import Recurrent
from numadeck.architectures.sparse import AttendSparse, Choose, Remember
from numadeck.architectures.weights import Weight
from numadeck.arrays import Floats
from numadeck.settings import WeightLayout

T = TypeVar("T")

Operation = (
    ops.Embed | ops.Normalize | ops.Multiply | ops.Match | ops.MixStreams | ops.Project
    | ops.ProjectHeads | ops.FeedForward | ops.RouteExperts | Attend | Recurrent | Remember
    | Choose | AttendSparse
)  # fmt: skip


class RopeTable(Protocol):
    def angles(self, start: int, stop: int, length: int, prompt_length: int) -> Floats:
        """For positions [start, stop): cosines, sines, then a factor on the whole query.

        The shape is [positions, width + 1]. Some scalings depend on the `length` that the
        sequence is being extended to, or on the length of its prompt.
        """
        ...


@dataclass(frozen=True, slots=True)
class Head:
    """outputs = scale · linear(hidden), then softcap · tanh(outputs / softcap)."""

    linear: Linear
    scale: float = 1.0
    softcap: float | None = None


@dataclass(frozen=True, slots=True)
class Leg:
    """Operations [start, stop) of a divided model's part, which run without a crossing."""

    start: int
    stop: int
    arrivals: tuple[str, ...] = ()  # Buffers that it takes from elsewhere.
    departures: tuple[str, ...] = ()


@dataclass(frozen=True)
class Program:
    """`prologue` turns tokens into the hidden buffer; `epilogue` leaves the final state in it."""

    hidden_size: int
    buffers: Mapping[str, int]  # Name to width; includes `operations.HIDDEN`.
    prologue: tuple[Operation, ...] = ()
    layers: tuple[tuple[Operation, ...], ...] = ()
    epilogue: tuple[Operation, ...] = ()
    head: Head | None = None
    ropes: tuple[RopeTable, ...] = ()
    # Matrices outside the operations, reached through `Backend.multiply`.
    loose_weights: tuple[Weight, ...] = ()
    max_context: int = 1
    layout: WeightLayout = WeightLayout()  # The family's defaults; None means off.
    lookups: tuple[Lookup, ...] = ()
    # The buffers that pass from layer to layer, the residual stream first.
    carried: tuple[str, ...] = (HIDDEN,)
    # Side by side: what a step starts from if it has no embedding, and its hidden states.
    inputs: tuple[str, ...] = (HIDDEN,)
    outputs: tuple[str, ...] = (HIDDEN,)
    legs: tuple[Leg, ...] = ()  # Only a part of a divided model has any.

    @cached_property
    def operations(self) -> tuple[Operation, ...]:
        return (*self.prologue, *(op for layer in self.layers for op in layer), *self.epilogue)

    @cached_property
    def attentions(self) -> tuple[Attend, ...]:
        return tuple(op for op in self.operations if isinstance(op, Attend))

    @cached_property
    def caches(self) -> dict[PagedCache, tuple[Attend | Remember, ...]]:
        """Each kind of cache with its layers, in order of first use: one page pool for each."""
        keepers = [op for op in self.operations if isinstance(op, Attend | Remember) and op.key]
        kinds = dict.fromkeys(op.cache for op in keepers)
        return {kind: tuple(op for op in keepers if op.cache == kind) for kind in kinds}

    @cached_property
    def recurrences(self) -> tuple[Recurrent, ...]:
        """The operations that keep something in a slot."""
        return tuple(op for op in self.operations if isinstance(op, Recurrent))

    @cached_property
    def routings(self) -> tuple[ops.RouteExperts, ...]:
        return tuple(op for op in self.operations if isinstance(op, ops.RouteExperts))

    @cached_property
    def stacks(self) -> frozenset[Weight]:
        """Of experts."""
        return frozenset(stack for op in self.routings for stack in op.stacks)

    @cached_property
    def is_causal(self) -> bool:
        """If not, a text must be read in one span."""
        return all(op.is_causal for op in self.attentions)

    @cached_property
    def given(self) -> tuple[str, ...]:
        """The buffers that are filled before a step: any inputs, then those of the lookups."""
        looked_up = (target for lookup in self.lookups for target in lookup.targets)
        return (*(self.inputs if self.vocabulary is None else ()), *looked_up)

    @cached_property
    def reach(self) -> int:
        """How many tokens before its own decide what is looked up for a token."""
        return max((lookup.reach for lookup in self.lookups), default=0)

    def width(self, buffers: tuple[str, ...]) -> int:
        return sum(self.buffers[name] for name in buffers)

    @cached_property
    def attention_beside(self) -> dict[str, Attend]:
        """By the name of a weight, the attention of its layer, if that has one."""
        return {
            weight.name: op
            for layer in self.layers
            for op in layer
            if isinstance(op, Attend)
            for weight in weights_in(layer)
        }

    @cached_property
    def vocabulary(self) -> int | None:
        """Rows of the embedding, or None when the program starts from hidden states."""
        return next((op.table.rows for op in self.prologue if isinstance(op, Embed)), None)

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        """Every weight once, in order of first use."""
        return tuple(dict.fromkeys(weights_in((self.operations, self.head, self.loose_weights))))

    @cached_property
    def tensors(self) -> frozenset[str]:
        """The stored ones that it reads."""
        loaded = (source.tensor for weight in self.weights for source in weight.sources)
        return frozenset((*loaded, *(name for each in self.lookups for name in each.tensors)))

    @cached_property
    def multiplied(self) -> tuple[tuple[Weight, ...], ...]:
        """By operation, and then for the head, the matrices whose rows are all computed."""
        return tuple(
            tuple(
                each for each in weights_in(part) if not (each.is_vector or isinstance(part, Embed))
            )
            for part in (*self.operations, self.head)
        )

    def section(self, start: int, stop: int, *, is_bare: bool = False) -> "Program":
        """Layers [start, stop) alone, so that a large model can run piece by piece.

        Unless it is bare, the first has the prologue, and the last the epilogue and the head.
        """
        if (key := (start, stop, is_bare)) not in self._sections:
            self._sections[key] = self._cut(*key)
        return self._sections[key]

    @cached_property
    def _sections(self) -> dict[tuple[int, int, bool], "Program"]:
        """Kept for what they cache, since a preview plans each for every format."""
        return {}

    def _cut(self, start: int, stop: int, is_bare: bool) -> "Program":
        begins, ends = start == 0 and not is_bare, stop == len(self.layers) and not is_bare
        section = replace(
            self,
            prologue=self.prologue if begins else (),
            layers=self.layers[start:stop],
            epilogue=self.epilogue if ends else (),
            head=self.head if ends else None,
            inputs=self.inputs if begins else self.carried,
            outputs=self.outputs if ends else self.carried,
        )
        named = set(parts_in(section.operations, str))
        used = (each for each in self.lookups if not named.isdisjoint(each.targets))
        return replace(section, lookups=tuple(used))

    def operations_before(self, layer: int) -> int:
        """Where the section that begins with this layer lies among the operations."""
        return len(self.prologue) + sum(map(len, self.layers[:layer])) if layer else 0

    def cuts(self) -> list[int]:
        """The layers that can begin a section: no later one borrows from before them."""
        latest: dict[PagedCache | str, int] = {}
        starts = set(range(len(self.layers)))
        for index, layer in enumerate(self.layers):
            for op in layer:
                borrowed: list[PagedCache | str] = []
                if isinstance(op, Choose):
                    latest[op.target] = index
                elif isinstance(op, AttendSparse):
                    borrowed += [recall.chosen for recall in op.recalls if recall.chosen]
                elif isinstance(op, Attend) and op.key:
                    latest[op.cache] = index
                elif isinstance(op, Attend):
                    borrowed.append(op.cache)
                for each in borrowed:
                    starts -= set(range(latest[each] + 1, index + 1))
        return sorted(starts)


def weights_in(part: object) -> Iterator[Weight]:
    """The weights anywhere inside an operation, or a tuple of them."""
    return parts_in(part, Weight)


def parts_in(part: object, kind: type[T]) -> Iterator[T]:
    """Depth first, in order. Planning walks every operation many times, so it does not recurse."""
    waiting = [part]
    while waiting:
        if isinstance(part := waiting.pop(), kind):
            yield part
        elif isinstance(part, tuple):
            waiting += part[::-1]
        elif read := _field_reader(cast(type, type(part))):
            waiting.append(read(part))


@cache
def _field_reader(kind: type) -> Callable[[object], object] | None:
    has_parts = is_dataclass(kind) and kind is not Weight
    return attrgetter(*(field.name for field in fields(kind))) if has_parts else None
