"""Stages: the units of compiling, between which a step can stop."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from numadeck.backends.torch.heads import PrepareHeads
from numadeck.backends.torch.operations import Operation, Values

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
    """Consecutive operations that know nothing of spans: only the number of rows varies."""

    def __init__(self, steps: Sequence[Operation], needed_later: set[str]) -> None:
        self.steps = steps
        self.rope = next((step.rope for step in steps if isinstance(step, PrepareHeads)), None)
        self.is_static = all(step.is_static for step in steps)
        self.inputs: list[str] = []
        written: set[str] = set()
        for step in steps:
            self.inputs += [name for name in step.reads if name not in written]
            written.update(step.writes)
        self.outputs = tuple(sorted(written & needed_later))
        self.compiled: CompiledStage | None = None

    def run(self, values: Values, *, eager: bool = False) -> None:
        if eager or self.compiled is None:
            for step in self.steps:
                step(values)
        else:
            results = self.compiled({name: values[name] for name in self.inputs})
            values.update(zip(self.outputs, results, strict=True))
