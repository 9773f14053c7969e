"""A program on a torch device: everything that it holds there, and one pass through it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from numadeck.architectures.operations import HIDDEN, Linear
from numadeck.architectures.program import Leg
from numadeck.backends.backend import LoadRequest
from numadeck.backends.batch import Batch
from numadeck.backends.torch.assembly import Step, into_parts, load_operations
from numadeck.backends.torch.attention import Attention
from numadeck.backends.torch.feed import Feed, FeedBuilder, View
from numadeck.backends.torch.fused import PRODUCTS, Fused, can_import_kernels
from numadeck.backends.torch.heads import PrepareHeads, Rope
from numadeck.backends.torch.layers import Projection
from numadeck.backends.torch.loading import Loader
from numadeck.backends.torch.matrices import Matrix
from numadeck.backends.torch.operations import POSITIONS, TOKENS, Values
from numadeck.backends.torch.span_tables import Tables
from numadeck.backends.torch.spanwise import Spanwise
from numadeck.backends.torch.sparse import Remember
from numadeck.backends.torch.stages import Stage
from numadeck.backends.torch.stopwatch import Stopwatch
from numadeck.backends.torch.transfers import Parcel, upload
from numadeck.monitor import Monitor

LOGIT_ROWS = "@logit_rows"  # Missing when every row has logits, or none.
_GIVEN = "@given"


@dataclass(frozen=True, slots=True)
class Inputs:
    """One step, on the device."""

    values: Values
    ropes: dict[Rope, Values]
    feeds: dict[View, Feed]
    batch: Batch

    def tensors(self) -> list[Tensor]:
        named = [each for group in (self.values, *self.ropes.values()) for each in group.values()]
        return named + [tensor for feed in self.feeds.values() for tensor in feed.tensors()]


class Network:
    def __init__(self, request: LoadRequest, monitor: Monitor) -> None:
        program, loader = request.program, Loader(request, monitor)
        self.program, self.device, self.dtype = program, loader.device, loader.dtype
        self.legs = program.legs or (Leg(0, len(program.operations)),)
        self._torch_paths = loader.fast_paths
        self._cache = request.plan.cache
        self.has_kernels = request.plan.has_kernels and can_import_kernels(monitor)
        self.loaded = load_operations(program, loader, self.has_kernels)
        plain = [step for each in self.loaded for step in each.plain]
        self.attentions = [step for step in plain if isinstance(step, Attention)]
        self._spanwise = [step for step in plain if isinstance(step, Spanwise)]
        self._indices = {op.routing.chosen for op in program.routings}
        # Stages within attention, which gain only from a compiler that fuses operations.
        self.gathers = [each.gather for each in self.attentions if each.format.needs_decoding]
        self.head = Projection([program.head.linear], loader) if program.head else None
        for weight in program.loose_weights:
            if weight.is_vector:
                loader.vector(weight)
            else:
                Projection([Linear(weight)], loader)
        self.matrices = list(loader.matrices.values())
        # By weight name: its matrix, and the rows in there that are its own.
        self._rows: dict[str, tuple[Matrix, slice]] = {}
        for parts, matrix in loader.matrices.items():
            start = 0
            for weight, _ in parts:
                self._rows.setdefault(weight.name, (matrix, slice(start, start + weight.rows)))
                start += loader.stored_rows(weight)
        self.dropped: set[str] = set()
        self.drop(())

    @property
    def fast_paths(self) -> tuple[str, ...]:
        return self._torch_paths + self.kernels

    def drop(self, kernels: Iterable[str]) -> None:
        """Their plain twins run from now on."""
        self.dropped.update(kernels)
        names = dict.fromkeys(each.fused.kernel for each in self.loaded if each.fused)
        self.kernels = tuple(name for name in names if name not in self.dropped)
        steps = [each.steps(self.dropped) for each in self.loaded]
        self._places = {step: at for at, own in enumerate(steps) for step in own}
        needed = {HIDDEN, *self.program.outputs, *(n for leg in self.legs for n in leg.departures)}
        by_leg = [
            [step for own in steps[leg.start : leg.stop] for step in own] for leg in self.legs
        ]
        self._parts = into_parts(by_leg, needed)
        parts = [part for own in self._parts for part in own]
        self.stages = [part for part in parts if isinstance(part, Stage)]
        self._needs = _Needs(self._places)
        # Whether a decoding step runs the same kernels on the same memory, whatever its sequences.
        self.is_replayable = not any(isinstance(part, Spanwise) for part in parts) and all(
            stage.is_static for stage in self.stages
        )
        # The same for any depth, which attention by torch cannot offer.
        self.reads_spans_on_device = self.is_replayable and not self._needs.views

    def allocate_pools(self) -> None:
        latest: dict[int, list[Tensor]] = {}
        for attention in self.attentions:
            if not attention.is_borrowing:
                pages = self._cache.pools[attention.view.pool].pages
                latest[attention.view.pool] = attention.format.allocate(pages, self.device)
            attention.planes = latest[attention.view.pool]
        for part in self._spanwise:
            part.allocate(self._cache, self.device)

    def planes(self, pool: int) -> list[Tensor]:
        """All that a pool holds, each shaped [1, kv heads, slots, field width]."""
        found = [a.planes for a in self.attentions if a.view.pool == pool and not a.is_borrowing]
        found += [m.planes for m in self._spanwise if isinstance(m, Remember) and m.pool == pool]
        return [plane for planes in found for plane in planes]

    def multiply(self, weight: str, inputs: Tensor) -> Tensor:
        matrix, rows = self._rows[weight]
        return self._product(inputs.to(self.device, self.dtype), matrix, None)[:, rows]

    def logits(self, hidden: Tensor) -> Tensor:
        assert self.head is not None
        [product] = self.head.products
        return product.split(self._product(hidden, product.matrix, product.bias))[0]

    def parcel(
        self, batch: Batch, tables: Tables | None = None, *, wants_all_rows: bool = False
    ) -> Parcel:
        ranges = [np.arange(s.position, s.position + len(s.inputs)) for s in batch.spans]
        arrays = {name: build(batch) for name, build in (tables or self._needs.tables).items()}
        arrays[POSITIONS] = np.concatenate(ranges)
        if batch.inputs.ndim == 1:
            arrays[TOKENS] = batch.inputs.astype(np.int64)
        if batch.given is not None:
            arrays[_GIVEN] = batch.given
        if not wants_all_rows:
            arrays[LOGIT_ROWS] = batch.logit_rows.astype(np.int64)
        return Parcel(arrays, self.device)

    def prepare(
        self, batch: Batch, fixed_length: int | None = None, steps: Iterable[Step] | None = None
    ) -> Inputs:
        """For `steps`, if not for those in use.

        With `fixed_length`, the shapes depend only on it and the number of one-token spans.
        """
        needs = self._needs if steps is None else _Needs(steps)
        parcel = self.parcel(batch, needs.tables)
        values = parcel.views(upload(parcel.bytes, self.device))
        if not self.has_kernels:  # Compilers want tensors that are no views of one another.
            values = {name: each.clone() for name, each in values.items()}
        ropes = {r: r.tables(batch.rope_angles, self.device, self.dtype) for r in needs.ropes}
        feeds = {}
        for view, attention in needs.views.items():
            builder = FeedBuilder(view, batch.spans, self._cache, self.device, self.dtype)
            if fixed_length:
                feeds[view] = builder.fixed(fixed_length)
            else:
                feeds[view] = builder.fitted(attention.most_runs)
        return Inputs(values, ropes, feeds, batch)

    def run(self, inputs: Inputs, check: Callable[[], None]) -> Tensor:
        """Extend the caches and return the final hidden states. `check` may end that early."""
        values = dict(inputs.values)
        self.run_leg(0, values, inputs, check)
        return self.hidden(values)

    def run_leg(
        self,
        leg: int,
        values: Values,
        inputs: Inputs,
        check: Callable[[], None],
        stopwatch: Stopwatch | None = None,
    ) -> None:
        """A stopwatch needs the operations one by one, so nothing runs compiled."""
        if (given := values.pop(_GIVEN, None)) is not None:
            widths = [self.program.buffers[name] for name in self.program.given]
            for name, own in zip(
                self.program.given, given.split_with_sizes(widths, 1), strict=True
            ):
                values[name] = self.as_value(name, own.contiguous())
        for part in self._parts[leg]:
            check()
            if isinstance(part, Stage) and (stopwatch or not part.compiled):
                for step in part.steps:
                    check()
                    run_step(step, values, inputs)
                    self._note_end(step, stopwatch)
            elif isinstance(part, Stage):
                values.update(inputs.ropes[part.rope] if part.rope else {})
                part.run(values)
            else:
                run_step(part, values, inputs)
                self._note_end(part, stopwatch)

    def as_value(self, name: str, rows: Tensor) -> Tensor:
        """A buffer that comes in fp32, as operations expect it."""
        return rows.to(torch.int64 if name in self._indices else self.dtype)

    def hidden(self, values: Values) -> Tensor:
        outputs = [values[name] for name in self.program.outputs]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)

    def _product(self, inputs: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
        if PRODUCTS in self.kernels:
            from numadeck.backends.torch.kernels import products, rows

            return products.multiply(inputs, matrix, rows.Ending(bias), dtype=torch.float32)
        outputs = matrix.multiply(inputs)
        return outputs if bias is None else outputs + bias

    def _note_end(self, step: Step, stopwatch: Stopwatch | None) -> None:
        if stopwatch:
            stopwatch.ended(self._places[step])


def run_step(step: Step, values: Values, inputs: Inputs) -> None:
    if isinstance(step, Attention):
        step.run(values, inputs.feeds[step.view])
    elif isinstance(step, Spanwise):
        step.run(values, inputs.batch.spans, inputs.batch.rope_angles)
    else:
        if isinstance(step, PrepareHeads) and step.rope:
            values.update(inputs.ropes[step.rope])
        step(values)


class _Needs:
    """What some steps must be told of a batch."""

    def __init__(self, steps: Iterable[Step]) -> None:
        own = list(steps)
        rotating = (step for step in own if isinstance(step, PrepareHeads))
        self.ropes = tuple({step.rope: None for step in rotating if step.rope})
        self.views = {step.view: step for step in own if isinstance(step, Attention)}
        fused = (step for step in own if isinstance(step, Fused))
        self.tables = {name: build for step in fused for name, build in step.tables.items()}
