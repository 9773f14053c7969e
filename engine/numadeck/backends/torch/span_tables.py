"""A step's spans as arrays, so that kernels read lengths, pages and slots on the device.

When every row is a reply's, their shapes depend only on the number of rows.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numadeck.backends.batch import Batch, SpanError
from numadeck.planning.cache import pages_for
from numadeck.planning.plan import CachePlan

Tables = Mapping[str, Callable[[Batch], NDArray[Any]]]  # By their names among a step's values.

ROWS = "@rows"
# For each row: its position, and its span's place, first row, end row, and slots to read and write.
POSITION, SPAN, FIRST_ROW, END_ROW, READ_SLOT, WRITE_SLOT = FIELDS = range(6)
MOST_REPLAYED = 64  # Rows of a step that is recorded as a graph.


def row_table(cache: CachePlan) -> Tables:
    def build(batch: Batch) -> NDArray[np.int32]:
        table, row = np.empty((len(batch.inputs), len(FIELDS)), np.int32), 0
        for at, span in enumerate(batch.spans):
            end, slots = row + len(span.inputs), (span.read_slot, span.write_slot)
            is_sound = 0 <= span.write_slot != span.read_slot and max(slots) < cache.slots
            if cache.slots and not (is_sound and (span.read_slot >= 0 or not span.position)):
                raise SpanError("a span needs a slot to read, and another to write")
            table[row:end] = 0, at, row, end, *slots
            table[row:end, POSITION] = np.arange(span.position, span.position + end - row)
            row = end
        return table

    return {ROWS: build}


def page_table(cache: CachePlan, pool: int) -> Tables:
    def build(batch: Batch) -> NDArray[np.int32]:
        count = len(batch.inputs) if len(batch.inputs) <= MOST_REPLAYED else len(batch.spans)
        table = np.zeros((count, pages_for(cache.context)), np.int32)
        for row, span in zip(table, batch.spans, strict=False):
            start = cache.pools[pool].first_seen(span.position)
            stop = pages_for(span.position + len(span.inputs))
            pages = span.pages[pool][start:stop]
            if len(pages) < stop - start or min(pages) < 0 or max(pages) >= cache.pools[pool].pages:
                raise SpanError(f"a span lacks pages from position {span.position} on")
            row[start:stop] = pages
        return table

    return {f"@pages{pool}": build}


def tile_table(size: int) -> Tables:
    """The first row of each run of at most `size` rows of a span. Few rows need none."""

    def build(batch: Batch) -> NDArray[np.int32]:
        firsts, row = list[int](), 0
        for span in batch.spans if len(batch.inputs) > MOST_REPLAYED else ():
            firsts += range(row, row := row + len(span.inputs), size)
        return np.array(firsts, np.int32)

    return {f"@tiles{size}": build}


def angle_table(rope: int) -> Tables:
    return {f"@angles{rope}": lambda batch: batch.rope_angles[rope].astype(np.float32, copy=False)}
