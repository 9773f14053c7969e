"""Reads a weight's values out of the tensors that hold them."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from numadeck.architectures.weights import Source, Weight
from numadeck.arrays import Bytes, Floats
from numadeck.checkpoints.checkpoint import Checkpoint
from numadeck.checkpoints.stored.tensors import matrix_shape
from numadeck.errors import NumericError

Element = TypeVar("Element", bound=np.generic)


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
        values = _read_vector(checkpoint, source, weight.columns)
    elif source.transform == "transpose":
        values = _read_rows(checkpoint, source, 0, weight.columns).T[start:stop]
    else:
        values = _read_rows(checkpoint, source, start, stop)

    if source.transform == "add_one":
        values = values + np.float32(1)
    elif source.transform == "negative_exp":
        with np.errstate(over="ignore"):  # The loader names a tensor that is not finite.
            values = -np.exp(values)
    elif source.transform == "normalize_rows":
        lengths = np.linalg.norm(values.astype(np.float64), axis=1, keepdims=True)
        values = values / np.maximum(lengths, 1e-12)
    return np.ascontiguousarray(values, np.float32)


def read_blocks(checkpoint: Checkpoint, source: Source, start: int, stop: int) -> Bytes:
    """The same rows as the checkpoint's own quantized blocks, for a source that is as stored."""
    return _gather(partial(checkpoint.read_blocks, source.tensor), source, start, stop)


def block_factor(checkpoint: Checkpoint, source: Source) -> float:
    """What those blocks' values are still to be multiplied by."""
    factor = checkpoint.block_factor(source.tensor, source.runs[0][0] if source.runs else 0)
    if not math.isfinite(factor):
        raise NumericError(
            f"The scale of {source.tensor} is not finite.",
            "The checkpoint is damaged; fetch or convert it again.",
        )
    return factor


def stored_runs(source: Source, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """The stored [start, stop) runs that make up rows [start, stop), unless they are scattered."""
    passed = 0
    for first, last in source.runs or ((0, stop),):
        low, high = max(start - passed, 0), min(stop - passed, last - first)
        if low < high:
            yield first + low, first + high
        passed += last - first


def stored_places(source: Source, start: int, stop: int) -> NDArray[np.int64]:
    """The stored row behind each of rows [start, stop)."""
    if not source.is_scattered:
        return np.concatenate([np.arange(*run) for run in stored_runs(source, start, stop)])
    places = np.arange(start, stop)
    if size := source.interleaved_head:
        head, within = np.divmod(places, size)
        half, pair = np.divmod(within, size // 2)
        places = head * size + 2 * pair + half
    return (source.runs[0][0] if source.runs else 0) + source.every * places


def _gather(
    read: Callable[[int, int], NDArray[Element]], source: Source, start: int, stop: int
) -> NDArray[Element]:
    if source.is_scattered:
        places = stored_places(source, start, stop)
        first = int(places.min())
        return read(first, int(places.max()) + 1)[places - first]
    pieces = [read(*run) for run in stored_runs(source, start, stop)]
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def _read_vector(checkpoint: Checkpoint, source: Source, length: int) -> Floats:
    rows, columns = matrix_shape(checkpoint.tensors[source.tensor].shape)
    whole = checkpoint.read_rows(source.tensor, 0, rows).reshape(-1)
    values = _gather(lambda first, last: whole[first:last], source, 0, length)
    if source.transform == "transpose":
        values = values.reshape(-1, columns).T
    return values.reshape(1, length)


def _read_rows(checkpoint: Checkpoint, source: Source, start: int, stop: int) -> Floats:
    if not source.stored_transposed:
        return _gather(partial(checkpoint.read_rows, source.tensor), source, start, stop)
    rows = checkpoint.tensors[source.tensor].shape[-2]
    whole = checkpoint.read_rows(source.tensor, source.item * rows, (source.item + 1) * rows).T
    return _gather(lambda first, last: whole[first:last], source, start, stop)
