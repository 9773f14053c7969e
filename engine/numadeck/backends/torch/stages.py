"""A program cut into stages: the units of compiling, and the points at which a step can stop."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from numadeck.architectures import operations as spec
from numadeck.architectures.program import Program
from numadeck.backends.torch import operations
from numadeck.backends.torch.attention import Attend
from numadeck.backends.torch.experts import RouteExperts
from numadeck.backends.torch.loading import Loader
from numadeck.backends.torch.operations import Operation, Values
from numadeck.settings import KvFormat

CompiledStage = Callable[[Values], tuple[Tensor, ...]]


class Body(torch.nn.Module):
    """A stage as a function. Being a module tells dynamo that its weights' shapes are fixed."""

    def __init__(self, steps: Sequence[Operation], outputs: tuple[str, ...]) -> None:
        super().__init__()
        self.steps = list(steps)
        self.outputs = outputs

    def forward(self, inputs: Values) -> tuple[Tensor, ...]:
        values = dict(inputs)
        for step in self.steps:
            step(values)
        return tuple([values[name] for name in self.outputs])


class Stage:
    """Consecutive operations of one layer, with at most one attention."""

    def __init__(self, steps: Sequence[Operation], needed_later: set[str]) -> None:
        self.steps = steps
        self.attend = next((step for step in steps if isinstance(step, Attend)), None)
        self.is_static = all(step.is_static for step in steps)
        self.inputs: list[str] = []
        written: set[str] = set()
        for step in steps:
            self.inputs += [name for name in step.reads if name not in written]
            written.update(step.writes)
        self.outputs = tuple(sorted(written & needed_later))
        self.compiled: CompiledStage | None = None

    def run(self, values: Values, *, eager: bool) -> None:
        if eager or self.compiled is None:
            for step in self.steps:
                step(values)
        else:
            results = self.compiled({name: values[name] for name in self.inputs if name in values})
            values.update(zip(self.outputs, results, strict=True))


def load_stages(program: Program, loader: Loader, kv: KvFormat) -> list[Stage]:
    runs = [
        run
        for layer in (program.prologue, *program.layers, program.epilogue)
        for run in _cut([_load(op, loader, kv) for op in layer])
    ]
    stages: list[Stage] = []
    needed = {spec.HIDDEN}
    for run in reversed(runs):
        stage = Stage(run, needed)
        needed = (needed - set(stage.outputs)) | set(stage.inputs)
        stages.append(stage)
    return stages[::-1]


def _cut(steps: Sequence[Operation]) -> Iterator[list[Operation]]:
    run: list[Operation] = []
    for step in steps:
        attends_again = isinstance(step, Attend) and any(isinstance(s, Attend) for s in run)
        if run and (attends_again or step.is_static != run[-1].is_static):
            yield run
            run = []
        run.append(step)
    if run:
        yield run


def _load(op: spec.Operation, loader: Loader, kv: KvFormat) -> Operation:
    match op:
        case spec.Embed():
            return operations.Embed(op, loader)
        case spec.Normalize():
            return operations.Normalize(op, loader)
        case spec.Project():
            return operations.Project(op, loader)
        case spec.ProjectHeads():
            return operations.ProjectHeads(op, loader)
        case spec.Attend():
            return Attend(op, loader, kv)
        case spec.FeedForward():
            return operations.FeedForward(op, loader)
        case spec.RouteExperts():
            return RouteExperts(op, loader)
