"""Reads a step's rows of the tables that stay in their files."""

from dataclasses import replace

import numpy as np

from numadeck import limits
from numadeck.architectures.lookups import Ids, Lookup, Ngrams
from numadeck.arrays import Floats
from numadeck.backends.batch import Span
from numadeck.checkpoints.checkpoint import Checkpoint
from numadeck.checkpoints.stored.tensors import matrix_shape
from numadeck.errors import CheckpointError


class Table:
    def __init__(self, checkpoint: Checkpoint, lookup: Lookup) -> None:
        self._lookup = lookup
        self._parts = [checkpoint.map_rows(name) for name in lookup.tensors]
        rows = (matrix_shape(checkpoint.tensors[name].shape)[0] for name in lookup.tensors)
        self._starts = np.cumsum([0, *rows])
        self._key = key = _with_stored_hashing(checkpoint, lookup.key)
        if isinstance(key, Ngrams):
            stretches = zip(key.offsets, key.sizes, strict=True)
            is_sound = all(0 <= at < at + size <= lookup.shape[0] for at, size in stretches)
        elif lookup.below:
            values = self.take(np.arange(lookup.shape[0]))
            is_sound = bool(values.min() >= 0 and values.max() < lookup.below)
        else:
            is_sound = True
        if not is_sound:
            raise CheckpointError(
                f"The table of {lookup.name} in {checkpoint.name} points past its end.",
                limits.DAMAGED,
            )

    def rows_for(self, span: Span) -> Floats:
        """[inputs, the widths of all targets]"""
        count, key = len(span.inputs), self._key
        tokens = np.asarray(span.tokens, np.int64)
        if isinstance(key, Ngrams):
            rows = key.rows(tokens, count)
        elif key == "text":
            second = span.position + count if span.second_text is None else span.second_text
            is_second = np.arange(span.position, span.position + count) >= second
            rows = is_second.astype(np.int64).clip(max=self._lookup.shape[0] - 1)
        else:
            rows = tokens[-count:]
        return self.take(rows.reshape(-1)).reshape(count, -1) * np.float32(self._lookup.scale)

    def take(self, rows: Ids) -> Floats:
        values = np.empty((len(rows), self._lookup.shape[1]), np.float32)
        parts = np.searchsorted(self._starts, rows, side="right") - 1
        for part in np.unique(parts):
            values[parts == part] = self._parts[part](rows[parts == part] - self._starts[part])
        return values


def _with_stored_hashing(checkpoint: Checkpoint, key: Ngrams | str) -> Ngrams | str:
    if not isinstance(key, Ngrams) or not key.stored:
        return key
    multipliers, sizes, offsets = map(checkpoint.read_integers, key.stored)
    return replace(
        key,
        multipliers=multipliers or key.multipliers,
        sizes=sizes or key.sizes,
        offsets=offsets or key.offsets,
    )
