"""A program on a torch device: everything that it holds there, and one pass through it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from numadeck.architectures.operations import Linear
from numadeck.backends.backend import LoadRequest
from numadeck.backends.batch import Batch
from numadeck.backends.torch.assembly import Step, into_parts, load_steps
from numadeck.backends.torch.attention import Attention
from numadeck.backends.torch.experts import RouteExperts
from numadeck.backends.torch.feed import Feed, FeedBuilder, View
from numadeck.backends.torch.heads import Rope
from numadeck.backends.torch.layers import Projection
from numadeck.backends.torch.loading import Loader
from numadeck.backends.torch.matrices import Matrix
from numadeck.backends.torch.operations import POSITIONS, TOKENS, Values
from numadeck.backends.torch.spanwise import Spanwise
from numadeck.backends.torch.sparse import Remember
from numadeck.backends.torch.stages import Stage
from numadeck.backends.torch.stopwatch import Stopwatch
from numadeck.monitor import Monitor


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
        self.device, self.dtype = loader.device, loader.dtype
        self.fast_paths = loader.fast_paths
        self._cache = request.plan.cache
        self._places = load_steps(program, loader, self._cache.format)
        self._parts = into_parts(self._places, program)
        self._routings = [step for step in self._places if isinstance(step, RouteExperts)]
        self.stages = [part for part in self._parts if isinstance(part, Stage)]
        self.attentions = [part for part in self._parts if isinstance(part, Attention)]
        self._spanwise = [part for part in self._parts if isinstance(part, Spanwise)]
        # Whether a decoding step runs the same kernels on the same memory, whatever its sequences.
        self.is_replayable = not self._spanwise and all(stage.is_static for stage in self.stages)
        self._given = {name: program.buffers[name] for name in program.given}
        self._outputs = program.outputs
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
        self._ropes = tuple({stage.rope: None for stage in self.stages if stage.rope})
        self._views = {attention.view: attention for attention in self.attentions}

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
        return matrix.multiply(inputs.to(self.device, self.dtype))[:, rows]

    def prepare(self, batch: Batch, fixed_length: int | None = None) -> Inputs:
        """With `fixed_length`, the shapes depend only on it and the number of one-token spans."""
        ranges = [np.arange(s.position, s.position + len(s.inputs)) for s in batch.spans]
        values = {POSITIONS: torch.from_numpy(np.concatenate(ranges)).to(self.device)}
        if batch.inputs.ndim == 1:
            values[TOKENS] = torch.tensor(batch.inputs).to(self.device, torch.int64)
        if batch.given is not None:
            columns = torch.tensor(batch.given).split_with_sizes(list(self._given.values()), 1)
            for name, given in zip(self._given, columns, strict=True):
                dtype = torch.int64 if name in self._indices else self.dtype
                values[name] = given.contiguous().to(self.device, dtype)
        ropes = {r: r.tables(batch.rope_angles, self.device, self.dtype) for r in self._ropes}
        feeds = {}
        for view, attention in self._views.items():
            builder = FeedBuilder(view, batch.spans, self._cache, self.device, self.dtype)
            if fixed_length:
                feeds[view] = builder.fixed(fixed_length)
            else:
                feeds[view] = builder.fitted(attention.most_runs)
        return Inputs(values, ropes, feeds, batch)

    def run(
        self, inputs: Inputs, check: Callable[[], None], stopwatch: Stopwatch | None = None
    ) -> Tensor:
        """Extend the caches and return the final hidden states. `check` may end that early.

        A stopwatch needs the operations one by one, so nothing runs compiled.
        """
        values = dict(inputs.values)
        for part in self._parts:
            check()
            if isinstance(part, Attention):
                part.run(values, inputs.feeds[part.view])
                self._note_end(part, stopwatch)
            elif isinstance(part, Spanwise):
                part.run(values, inputs.batch.spans, inputs.batch.rope_angles)
                self._note_end(part, stopwatch)
            else:
                values.update(inputs.ropes[part.rope] if part.rope else {})
                if stopwatch is None:
                    part.run(values)
                else:
                    for step in part.steps:
                        step(values)
                        self._note_end(step, stopwatch)
        outputs = [values[name] for name in self._outputs]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)

    def choices(self) -> Tensor:
        """Of the latest step, as `Observation.choices`."""
        return torch.cat([each.chosen.flatten() for each in self._routings]).cpu()

    def _note_end(self, step: Step, stopwatch: Stopwatch | None) -> None:
        if stopwatch:
            stopwatch.ended(self._places[step])
