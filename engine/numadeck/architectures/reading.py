"""Reads a weight's values out of the tensors that hold them."""

from collections.abc import Iterator

import numpy as np

from numadeck.architectures.weights import Source, Weight
from numadeck.arrays import Floats
from numadeck.checkpoints.checkpoint import Checkpoint


def read_weight(
    checkpoint: Checkpoint, weight: Weight, item: int = 0, start: int = 0, stop: int | None = None
) -> Floats:
    """Rows [start, stop) of one matrix of a weight, as [rows, columns]. A vector is one row."""
    source = weight.sources[item]
    stop = weight.rows if stop is None else stop
    if start == stop:
        return np.empty((0, weight.columns), np.float32)
    if source.transform == "identity":
        return np.eye(stop - start, weight.columns, start, np.float32)
    if weight.is_vector:
        values = checkpoint.read_rows(source.tensor, 0, 1)
        values = np.hstack([values[:, a:b] for a, b in stored_runs(source, 0, weight.columns)])
    elif source.transform == "transpose":
        values = _read_rows(checkpoint, source, 0, weight.columns).T[start:stop]
    else:
        values = _read_rows(checkpoint, source, start, stop)

    if source.transform == "add_one":
        values = values + np.float32(1)
    elif source.transform == "normalize_rows":
        lengths = np.linalg.norm(values.astype(np.float64), axis=1, keepdims=True)
        values = values / np.maximum(lengths, 1e-12)
    return np.ascontiguousarray(values, np.float32)


def stored_runs(source: Source, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """The stored [start, stop) runs that make up rows [start, stop) of a source."""
    passed = 0
    for first, last in source.runs or ((0, stop),):
        low, high = max(start - passed, 0), min(stop - passed, last - first)
        if low < high:
            yield first + low, first + high
        passed += last - first


def _read_rows(checkpoint: Checkpoint, source: Source, start: int, stop: int) -> Floats:
    runs = stored_runs(source, start, stop)
    if source.stored_transposed:
        whole = checkpoint.read_rows(source.tensor, 0, checkpoint.tensors[source.tensor].shape[0])
        pieces = [whole.T[first:last] for first, last in runs]
    else:
        pieces = [checkpoint.read_rows(source.tensor, first, last) for first, last in runs]
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
