"""A model as the backends see it: operations and weights, with no family names."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from typing import Protocol

from numadeck.architectures.operations import Attend, Embed, Linear, Operation, PagedCache
from numadeck.architectures.weights import Weight
from numadeck.arrays import Floats
from numadeck.settings import WeightLayout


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

    @cached_property
    def operations(self) -> tuple[Operation, ...]:
        return (*self.prologue, *(op for layer in self.layers for op in layer), *self.epilogue)

    @cached_property
    def attentions(self) -> tuple[Attend, ...]:
        """The operations that own a KV cache, in order."""
        return tuple(op for op in self.operations if isinstance(op, Attend))

    @cached_property
    def caches(self) -> dict[PagedCache, tuple[Attend, ...]]:
        """Each kind of cache with its layers, in order of first use: one page pool for each."""
        kinds = dict.fromkeys(op.cache for op in self.attentions)
        return {kind: tuple(op for op in self.attentions if op.cache == kind) for kind in kinds}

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

    def section(self, start: int, stop: int) -> "Program":
        """Layers [start, stop) alone, so that a large model can run piece by piece."""
        is_last = stop == len(self.layers)
        return replace(
            self,
            prologue=self.prologue if start == 0 else (),
            layers=self.layers[start:stop],
            epilogue=self.epilogue if is_last else (),
            head=self.head if is_last else None,
        )


def weights_in(part: object) -> Iterator[Weight]:
    """The weights anywhere inside an operation, or a tuple of them."""
    if isinstance(part, Weight):
        yield part
    elif isinstance(part, tuple):
        for item in part:
            yield from weights_in(item)
    elif is_dataclass(part):
        for field in fields(part):
            yield from weights_in(getattr(part, field.name))
