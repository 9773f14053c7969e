"""Device functions that read `span_tables.ROWS`."""

import triton
import triton.language as tl

from numadeck.backends.torch import span_tables
from numadeck.planning import plan

PAGE = tl.constexpr(plan.PAGE)
POSITION, SPAN, FIRST_ROW, END_ROW, READ_SLOT, WRITE_SLOT = map(tl.constexpr, span_tables.FIELDS)
_FIELDS = tl.constexpr(len(span_tables.FIELDS))


@triton.jit
def about(rows: tl.tensor, row: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(rows + row * _FIELDS + FIELD)
