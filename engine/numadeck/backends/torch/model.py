"""A program on a torch device: everything that it holds there, and one pass through it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from numadeck.architectures.operations import HIDDEN, Linear
from numadeck.backends.backend import LoadRequest, Step
from numadeck.backends.torch.feed import MASK, Feed, View, build_feed
from numadeck.backends.torch.layers import Projection
from numadeck.backends.torch.loading import Loader
from numadeck.backends.torch.matrices import Matrix
from numadeck.backends.torch.operations import POSITIONS, TOKENS, Values
from numadeck.backends.torch.stages import load_stages
from numadeck.monitor import Monitor

Cache = list[list[Tensor]]  # Each stage's planes.


@dataclass(frozen=True, slots=True)
class Inputs:
    """One step, on the device."""

    values: Values
    feeds: dict[View, Feed]

    def tensors(self) -> list[Tensor]:
        groups = (self.values, *(feed.values for feed in self.feeds.values()))
        return [tensor for group in groups for tensor in group.values()]


class Model:
    def __init__(self, request: LoadRequest, monitor: Monitor) -> None:
        program, loader = request.program, Loader(request, monitor)
        self.device, self.dtype = loader.device, loader.dtype
        self.fast_paths = loader.fast_paths
        self.stages = load_stages(program, loader, request.plan.cache.format)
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
        self._views = tuple({s.attend.view: None for s in self.stages if s.attend})

    def new_cache(self, context: int) -> Cache:
        return [s.attend.new_cache(context, self.device) if s.attend else [] for s in self.stages]

    def multiply(self, weight: str, inputs: Tensor) -> Tensor:
        matrix, rows = self._rows[weight]
        return matrix.multiply(inputs.to(self.device, self.dtype))[:, rows]

    def prepare(self, step: Step, start: int, fixed_length: int | None = None) -> Inputs:
        positions = torch.arange(start, start + len(step.inputs), device=self.device)
        given = torch.tensor(step.inputs)
        values = {POSITIONS: positions}
        if given.is_floating_point():
            values[HIDDEN] = given.to(self.device, self.dtype)
        else:
            values[TOKENS] = given.to(self.device, torch.int64)
        feeds = {
            view: build_feed(view, start, positions, step.rope_angles, self.dtype, fixed_length)
            for view in self._views
        }
        return Inputs(values, feeds)

    def run(self, inputs: Inputs, cache: Cache, monitor: Monitor) -> Tensor:
        """Extend the cache and return the final hidden states."""
        values = dict(inputs.values)
        # A lone first token would need compiled graphs of its own, as sizes of 1 are special.
        eager = any(feed.length == 1 for feed in inputs.feeds.values())
        for stage, planes in zip(self.stages, cache, strict=True):
            monitor.check()
            if stage.attend:
                feed = inputs.feeds[stage.attend.view]
                values.pop(MASK, None)
                values.update(feed.values)
                for name, plane in zip(stage.attend.plane_names, planes, strict=True):
                    values[name] = plane.narrow(1, feed.first, feed.length)
            stage.run(values, eager=eager)
        return values[HIDDEN]
