"""Operations that take each span by itself. They stay outside the compiled stages."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from numadeck.arrays import Floats
from numadeck.backends.batch import Span
from numadeck.backends.torch.operations import Values
from numadeck.planning.plan import CachePlan

Angles = Sequence[Floats]  # By rope table, with a row for each input.


class Spanwise(ABC):
    def __init__(self, inputs: Sequence[str | None], target: str | None) -> None:
        self.inputs = tuple(name for name in inputs if name)
        self.outputs = (target,) if target else ()

    def allocate(self, cache: CachePlan, device: torch.device) -> None:
        """Make whatever it keeps between steps."""
        return

    def run(self, values: Values, spans: Sequence[Span], angles: Angles) -> None:
        results, row = [], 0
        for span in spans:
            rows = slice(row, row + len(span.inputs))
            own = {name: values[name][rows] for name in self.inputs}
            results.append(self._run_span(own, span, [table[rows] for table in angles]))
            row = rows.stop
        for name in self.outputs:
            values[name] = torch.cat([each for each in results if each is not None])

    @abstractmethod
    def _run_span(self, values: Values, span: Span, angles: Angles) -> Tensor | None:
        """The span's rows of the target."""
