"""Sparse attention's operations on the kernels. They keep their plain twins' pages and slots."""

from collections.abc import Sequence

from torch import Tensor

from numadeck.architectures import recurrent
from numadeck.architectures import sparse as spec
from numadeck.architectures.operations import Rotation
from numadeck.backends.batch import Span
from numadeck.backends.torch import recurrence as plain_recurrence
from numadeck.backends.torch import span_tables
from numadeck.backends.torch import sparse as plain
from numadeck.backends.torch.fused import Fused
from numadeck.backends.torch.kernels import indexing, memories, pooling, sparse
from numadeck.backends.torch.kernels.heads import rope_form, turn
from numadeck.backends.torch.loading import Loader
from numadeck.backends.torch.operations import Values
from numadeck.backends.torch.span_tables import ROWS
from numadeck.backends.torch.spanwise import Spanwise

_SPARSE = "Triton sparse attention"


class Average(Fused):
    kernel = _SPARSE

    def __init__(
        self, op: recurrent.Average, twin: plain_recurrence.Average, loader: Loader
    ) -> None:
        super().__init__(twin.inputs, twin.outputs, span_tables.row_table(loader.cache))
        self._op, self._twin = op, twin

    def __call__(self, values: Values) -> None:
        op, gate = self._op, _optional(values, self._op.gate)
        values[op.target] = pooling.average(op, self._twin, values[op.source], gate, values[ROWS])

    def kept(self, span: Span) -> list[Tensor]:
        """An empty pool's logarithm would outweigh every error."""
        state = self._twin.slots.all[span.write_slot]
        return [state.masked_fill(state[1] < plain_recurrence.NOTHING / 2, 0)]


class _OnMemories(Fused):
    kernel = _SPARSE

    def __init__(
        self,
        twin: Spanwise,
        keepers: Sequence[plain.Remember],
        rotation: Rotation | None,
        loader: Loader,
    ) -> None:
        pages = [span_tables.page_table(loader.cache, each.pool) for each in keepers]
        angles = span_tables.angle_table(rotation.table) if rotation else {}
        tables = span_tables.row_table(loader.cache), angles, *pages
        super().__init__(
            twin.inputs, twin.outputs, {name: own[name] for own in tables for name in own}
        )
        self.variant = tuple(each.cache for each in keepers), len(twin.inputs)
        self._keepers = [(each, name) for each, [name] in zip(keepers, pages, strict=True)]
        self._angles = next(iter(angles), None)

    def _memories(self, values: Values) -> list[memories.Memory]:
        return [memories.memory_of(each, values[pages]) for each, pages in self._keepers]


class Remember(_OnMemories):
    def __init__(self, op: spec.Remember, twin: plain.Remember, loader: Loader) -> None:
        super().__init__(twin, [twin], op.rotation, loader)
        self._op, self._twin = op, twin

    def __call__(self, values: Values) -> None:
        op, [memory], angles = self._op, self._memories(values), _optional(values, self._angles)
        key, value = values[op.key], _optional(values, op.value)
        memories.remember(op, self._twin, key, value, memory, values[ROWS], angles)

    def kept(self, span: Span) -> list[Tensor]:
        return list(self._twin.read(span, self._twin.made(span)))


class Choose(_OnMemories):
    def __init__(self, op: spec.Choose, twin: plain.Choose, loader: Loader) -> None:
        super().__init__(twin, [twin.memory], op.rotation, loader)
        self._op, self._norm = op, twin.queries.norm

    def __call__(self, values: Values) -> None:
        op, [memory], angles = self._op, self._memories(values), _optional(values, self._angles)
        queries = turn(values[op.query], op.heads, self._norm, rope_form(op.rotation), angles)
        weights = _optional(values, op.weights)
        values[op.target] = indexing.choose(op, queries, weights, memory, values[ROWS])


class AttendSparse(_OnMemories):
    def __init__(self, op: spec.AttendSparse, twin: plain.AttendSparse, loader: Loader) -> None:
        super().__init__(twin, twin.memories, op.rotation, loader)
        self._op, self._norm, self._sinks = op, twin.queries.norm, twin.sinks

    def __call__(self, values: Values) -> None:
        op, angles = self._op, _optional(values, self._angles)
        queries = turn(values[op.query], op.heads, self._norm, rope_form(op.rotation), angles)
        lists = [_optional(values, each.chosen) for each in op.recalls]
        result = sparse.attend(
            op, queries, self._memories(values), lists, self._sinks, values[ROWS]
        )
        if op.rotates_back and op.rotation:
            result = turn(result, op.heads, None, rope_form(op.rotation, -1), angles).flatten(1)
        values[op.target] = result


def _optional(values: Values, name: str | None) -> Tensor | None:
    return values[name] if name else None
