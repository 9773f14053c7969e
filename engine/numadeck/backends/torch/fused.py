"""An operation on the Triton kernels, which stands in for plain steps that share its weights."""

import importlib
from collections.abc import Hashable, Sequence
from typing import ClassVar

from torch import Tensor

from numadeck.backends.batch import Span
from numadeck.backends.torch.fast_paths import first_line
from numadeck.backends.torch.operations import Operation, Values
from numadeck.backends.torch.span_tables import Tables
from numadeck.monitor import Monitor

PRODUCTS = "Triton products"


def can_import_kernels(monitor: Monitor) -> bool:
    try:
        importlib.import_module("numadeck.backends.torch.kernels.operations")
    except Exception as error:  # A Triton for another torch or Python fails in many ways.
        monitor.warn(
            f"Triton cannot be used ({first_line(error)}); using torch's slower operations."
        )
        return False
    return True


class Fused(Operation):
    kernel: ClassVar[str]  # Its name in warnings, under which it is dropped with its like.
    # What decides its kernels but does not show in its operation. Each kind is checked at load.
    variant: Hashable = None

    def __init__(
        self, reads: Sequence[str], writes: tuple[str, ...], tables: Tables | None = None
    ) -> None:
        super().__init__(tuple(reads), writes)
        self.tables = tables or {}

    def kept(self, span: Span) -> list[Tensor]:
        """The state that the span has left, for the comparison at load."""
        return []

    def _residual(self, values: Values, accumulates: bool) -> Tensor | None:
        return values[self.writes[0]] if accumulates else None
