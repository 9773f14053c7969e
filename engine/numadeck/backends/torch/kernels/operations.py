"""The program's operations on the kernels. Each takes its weights from its plain twin."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from numadeck.architectures import operations as spec
from numadeck.architectures import recurrent, sparse
from numadeck.architectures.program import Operation as AnyOperation
from numadeck.backends.batch import Span
from numadeck.backends.torch import operations as plain
from numadeck.backends.torch import recurrence as plain_recurrence
from numadeck.backends.torch import span_tables
from numadeck.backends.torch.attention import Attention
from numadeck.backends.torch.experts import RouteExperts
from numadeck.backends.torch.fused import PRODUCTS, Fused
from numadeck.backends.torch.heads import PrepareHeads
from numadeck.backends.torch.kernels import (
    attention,
    products,
    recurrence,
    routing,
    sparse_operations,
)
from numadeck.backends.torch.kernels.products import Stack, multiply
from numadeck.backends.torch.kernels.rows import Ending, end, normalize
from numadeck.backends.torch.layers import ACTIVATIONS
from numadeck.backends.torch.loading import Loader
from numadeck.backends.torch.operations import POSITIONS, TOKENS, Values
from numadeck.backends.torch.planes import PlanarMatrix
from numadeck.backends.torch.span_tables import ROWS

_LONE_TOKENS = 8  # Up to these, tokens seldom share an expert, so sorting them would not pay.


class Embed(Fused):
    kernel = PRODUCTS

    def __init__(self, op: spec.Embed, twin: plain.Embed, loader: Loader) -> None:
        super().__init__(twin.reads, twin.writes)
        assert isinstance(twin.table, PlanarMatrix)
        self._op, self._twin, self._table, self._dtype = op, twin, twin.table, loader.dtype

    def __call__(self, values: Values) -> None:
        rows, learned = products.unpack(self._table, values[TOKENS], self._dtype), None
        if self._twin.positions is not None:
            learned = self._twin.positions.read(values[POSITIONS], self._dtype)
        values[self._op.target] = end(rows, Ending(scale=self._op.scale, residual=learned))


class Normalize(Fused):
    kernel = "Triton norms"

    def __init__(self, op: spec.Normalize, twin: plain.Normalize, loader: Loader) -> None:
        super().__init__(twin.reads, twin.writes)
        self._op, self._norm = op, twin.norm

    def __call__(self, values: Values) -> None:
        op = self._op
        residual = self._residual(values, op.accumulate)
        values[op.target] = normalize(values[op.source], self._norm, residual)


class Project(Fused):
    kernel = PRODUCTS

    def __init__(self, op: spec.Project, twin: plain.Project, loader: Loader) -> None:
        super().__init__(twin.reads, twin.writes)
        self._op, self._twin = op, twin

    def __call__(self, values: Values) -> None:
        op, parts = self._op, self._twin.projection.products
        x, norm = values[op.source], self._twin.norm
        if norm and len(x) > 1:
            x, norm = normalize(x, norm), None
        is_alone = len(self.writes) == 1 and not parts[0].is_padded
        residual = self._residual(values, op.accumulate and is_alone)
        dtype, results = torch.float32 if self._twin.is_exact else None, list[Tensor]()
        for part in parts:
            ending = Ending(part.bias, scale=op.scale, residual=residual)
            results += part.split(multiply(x, part.matrix, ending, norm, dtype))
        for target, result in zip(self.writes, results, strict=True):
            values[target] = values[target] + result if op.accumulate and not is_alone else result


class ProjectHeads(Fused):
    kernel = PRODUCTS

    def __init__(self, op: spec.ProjectHeads, twin: plain.ProjectHeads, loader: Loader) -> None:
        super().__init__(twin.reads, twin.writes)
        assert isinstance(twin.stack, PlanarMatrix)
        self._op, self._twin, self._stack = op, twin, twin.stack

    def __call__(self, values: Values) -> None:
        op, x, width = self._op, values[self._op.source], self._stack.columns
        if len(x) > _LONE_TOKENS:
            rows = slice(0, op.stack.count * op.stack.rows)
            self._twin.apply(values, products.unpack(self._stack, rows, x.dtype))
            return
        heads = x.reshape(-1, width + op.carried)
        result = products.multiply_each(heads, self._stack, Ending(), Stack(op.stack.count))
        result = torch.cat((result, heads[:, width:]), 1) if op.carried else result
        values[op.target] = result.view(len(x), -1)


class FeedForward(Fused):
    kernel = PRODUCTS

    def __init__(self, op: spec.FeedForward, twin: plain.FeedForward, loader: Loader) -> None:
        super().__init__(twin.reads, twin.writes)
        self._op, self._twin = op, twin

    def __call__(self, values: Values) -> None:
        op, twin = self._op, self._twin
        x, norm, wide = values[op.source], twin.norm, twin.network.widen.products
        if norm and (len(wide) > 1 or op.output_gate):
            x, norm = normalize(x, norm), None
        inner = Ending(None, op.activation, op.gate is not None, op.clamp)
        if len(wide) == 1:
            hidden = multiply(x, wide[0].matrix, inner._replace(bias=wide[0].bias), norm)
        else:
            halves = [multiply(x, part.matrix, Ending(part.bias)) for part in wide]
            hidden = end(torch.cat(halves, 1), inner)
        [down], residual = twin.network.narrow.products, self._residual(values, op.accumulate)
        ending = Ending(down.bias, scale=op.scale)
        if twin.output_gate is None:
            values[op.target] = multiply(hidden, down.matrix, ending._replace(residual=residual))
            return
        result = multiply(hidden, down.matrix, ending)
        result = result * x.float().mm(twin.output_gate).sigmoid().to(result.dtype)
        values[op.target] = result if residual is None else residual + result


class Experts(Fused):
    kernel = "Triton experts"

    def __init__(self, op: spec.RouteExperts, twin: RouteExperts, loader: Loader) -> None:
        super().__init__(twin.reads, twin.writes)
        self._op, self._twin = op, twin
        linears = {each.weight: each for each in (op.gate, op.up, op.down) if each}
        self._stacks = []
        for weights, matrix in loader.stacks(op).items():
            biases = [loader.vector(bias) for each in weights if (bias := linears[each].bias)]
            bias_table = torch.cat(biases) if biases else None
            self._stacks.append((matrix, bias_table, loader.orders.get(weights)))
        self.variant = self._reorders = tuple(orders is not None for *_, orders in self._stacks)

    def __call__(self, values: Values) -> None:
        op, twin = self._op, self._twin
        x, norm = values[op.source], twin.norm
        if norm and (len(x) > 1 or any(self._reorders)):
            x, norm = normalize(x, norm), None
        if isinstance(twin.router, str):
            logits = values[twin.router]
        else:
            [router] = twin.router.products
            logits = multiply(x, router.matrix, Ending(router.bias), norm, torch.float32)
        given = values[op.routing.chosen] if op.routing.chosen else None
        chosen, shares = routing.choose(
            logits, op.routing, twin.selection_bias, twin.expert_scales, given
        )
        grouping = routing.group(chosen, op.count) if len(x) > _LONE_TOKENS else None

        def product(inputs: Tensor, at: int, ending: Ending) -> Tensor:
            (matrix, bias, orders), is_first = self._stacks[at], inputs is x
            stack = Stack(op.count, chosen, op.routing.top_k if is_first else 1)
            if orders is not None:
                inputs, stack = products.reordered(inputs, orders, stack), stack._replace(fan=1)
            arguments = inputs, matrix, ending._replace(bias=bias), stack
            if grouping:
                return products.multiply_together(*arguments, grouping)
            return products.multiply_each(*arguments, norm if is_first else None)

        inner = Ending(None, op.activation, op.gate is not None, op.clamp)
        if len(self._stacks) == 2:
            hidden = product(x, 0, inner)
        else:
            hidden = end(torch.cat([product(x, at, Ending()) for at in (0, 1)], 1), inner)
        residual = self._residual(values, op.accumulate)
        values[op.target] = routing.join(product(hidden, -1, Ending()), shares, op.scale, residual)
        values[twin.listing] = chosen


class Attend(Fused):
    kernel = "Triton attention"

    def __init__(
        self, op: spec.Attend, heads: PrepareHeads, layer: Attention, loader: Loader
    ) -> None:
        tables = {
            **span_tables.row_table(loader.cache),
            **span_tables.page_table(loader.cache, layer.view.pool),
            **span_tables.tile_table(attention.prompt_tile(op, loader.dtype)[0]),
            **(span_tables.angle_table(op.rotation.table) if op.rotation else {}),
        }
        super().__init__(
            [name for name in (op.query, op.key, op.value) if name], (op.target,), tables
        )
        self._op, self._heads, self._layer = op, heads, layer
        self._slopes = torch.tensor(op.alibi.slopes, device=loader.device) if op.alibi else None

    def __call__(self, values: Values) -> None:
        op, layer = self._op, self._layer
        rows, pages, tiles, *angles = (values[name] for name in self.tables)
        reading = attention.Reading(rows, pages, tiles, angles[0] if angles else None)
        buffers = [values[name] for name in self.reads]
        queries = attention.prepare(op, self._heads, layer, buffers, reading)
        values[op.target] = attention.attend(op, layer, queries, self._slopes, reading)


class Convolve(Fused):
    kernel = "Triton recurrences"

    def __init__(
        self, op: recurrent.Convolve, twin: plain_recurrence.Convolve, loader: Loader
    ) -> None:
        super().__init__(twin.inputs, twin.outputs, span_tables.row_table(loader.cache))
        self._op, self._window = op, twin.window

    def __call__(self, values: Values) -> None:
        op, source = self._op, values[self._op.source]
        result = recurrence.convolve(source, self._window, values[ROWS]).to(source.dtype)
        values[op.target] = values[op.target] + result if op.accumulate else result

    def kept(self, span: Span) -> list[Tensor]:
        return [self._window.slots.all[span.write_slot]]


class Recur(Fused):
    kernel = "Triton recurrences"

    def __init__(self, op: recurrent.Recur, twin: plain_recurrence.Recur, loader: Loader) -> None:
        super().__init__(twin.inputs, twin.outputs, span_tables.row_table(loader.cache))
        self._op, self._twin = op, twin

    def __call__(self, values: Values) -> None:
        op, twin, rows = self._op, self._twin, values[ROWS]
        sources = zip((op.query, op.key, op.value), twin.windows, strict=True)
        convolved = [recurrence.convolve(values[name], window, rows) for name, window in sources]
        strengths = values[op.strength] if op.strength else None
        result = recurrence.recur(op, twin, convolved, values[op.step], strengths, rows)
        if twin.norm:
            result = normalize(result.view(-1, op.value_width), twin.norm).view_as(result)
        gate = values[op.gate]
        values[op.target] = (result * ACTIVATIONS[op.gate_activation](gate.float())).to(gate.dtype)

    def kept(self, span: Span) -> list[Tensor]:
        slots = self._twin.states, *(window.slots for window in self._twin.windows)
        return [each.all[span.write_slot] for each in slots]


_FUSED: dict[type, Any] = {
    spec.Embed: Embed,
    spec.Normalize: Normalize,
    spec.Project: Project,
    spec.ProjectHeads: ProjectHeads,
    spec.FeedForward: FeedForward,
    spec.RouteExperts: Experts,
    spec.Attend: Attend,
    recurrent.Convolve: Convolve,
    recurrent.Recur: Recur,
    recurrent.Average: sparse_operations.Average,
    sparse.Remember: sparse_operations.Remember,
    sparse.Choose: sparse_operations.Choose,
    sparse.AttendSparse: sparse_operations.AttendSparse,
}


def fuse(op: AnyOperation, twins: Sequence[object], loader: Loader) -> Fused | None:
    """None where the plain steps are all there is, or as good."""
    match twins[0]:
        case plain.Embed(table=matrix) | plain.ProjectHeads(stack=matrix):
            if not isinstance(matrix, PlanarMatrix):
                return None
    fused: Fused | None = _FUSED[type(op)](op, *twins, loader) if type(op) in _FUSED else None
    return fused
