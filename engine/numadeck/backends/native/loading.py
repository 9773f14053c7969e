"""Streams a checkpoint's weights into native memory, as the plan places them."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from numadeck import _native
from numadeck.architectures.reading import block_factor, read_blocks, read_weight, stored_runs
from numadeck.architectures.weights import Source, Weight
from numadeck.arrays import Floats
from numadeck.backends.backend import LoadRequest
from numadeck.checkpoints.checkpoint import FileSpan
from numadeck.codebooks import packed_ranks
from numadeck.errors import CheckpointError, NumericError
from numadeck.formats import FORMATS, PLAIN_FORMATS
from numadeck.monitor import Monitor
from numadeck.planning import footprint
from numadeck.planning.plan import WeightPlan

LoadedWeight = _native.Matrix | _native.Vector

_CHUNK_VALUES = 2 << 20  # Bounds the memory of rows that Python has to decode.


class WeightLoader:
    def __init__(self, weights: _native.Weights, request: LoadRequest, monitor: Monitor) -> None:
        self._weights = weights
        self._request = request
        self._checkpoint = request.checkpoint
        self._monitor = monitor

    def load_all(self) -> dict[str, LoadedWeight]:
        plans = self._request.plan.weights
        total, done = sum(sum(plan.shard_bytes) for plan in plans), 0
        loaded: dict[str, LoadedWeight] = {}
        for weight, plan in zip(self._request.program.weights, plans, strict=True):
            self._monitor.progress("Loading weights", done, total)
            load = self._load_vector if weight.is_vector else self._load_matrix
            loaded[weight.name] = load(weight, plan)
            self._monitor.weight_loaded(weight.name)
            done += sum(plan.shard_bytes)
        self._monitor.progress("Loading weights", total, total)
        return loaded

    def _load_vector(self, weight: Weight, plan: WeightPlan) -> LoadedWeight:
        values = read_weight(self._checkpoint, weight)
        if not np.isfinite(values).all():
            raise self._failure(_native.LoadResult.not_finite, weight.sources[0], plan)
        return self._weights.add_vector(values)

    def _load_matrix(self, weight: Weight, plan: WeightPlan) -> LoadedWeight:
        if FORMATS[plan.format].has_codebook:
            self._weights.set_codebook(plan.format, packed_ranks(plan.format))
        matrix = self._weights.add_matrix(
            plan.format, weight.count, weight.rows, weight.columns, plan.store, plan.row_bounds
        )
        for item, source in enumerate(weight.sources):
            for result in self._fill(matrix, weight, plan, item):
                if result != _native.LoadResult.done:
                    raise self._failure(result, source, plan)
                self._monitor.check()
        return matrix

    def _fill(
        self, matrix: _native.Matrix, weight: Weight, plan: WeightPlan, item: int
    ) -> Iterator[_native.LoadResult]:
        if path := self._request.rounded.get(weight.name):
            start = item * weight.rows * FORMATS[plan.format].row_bytes(weight.columns)
            yield self._read_file(matrix, item, plan.format, path, [(start, weight.rows)])
            return
        source = weight.sources[item]
        encoding = self._checkpoint.tensors[source.tensor].encoding
        is_plain = encoding in PLAIN_FORMATS
        keeps_blocks = source.is_as_stored and encoding == plan.format and not is_plain
        if keeps_blocks and (factor := block_factor(self._checkpoint, source)) != 1:
            self._weights.set_factor(matrix, item, factor)
        span = self._checkpoint.file_span(source.tensor)
        if (
            span
            and not source.is_scattered
            and (keeps_blocks or (source.is_as_stored and is_plain))
        ):
            yield self._fill_from_file(matrix, weight, item, span)
            return

        if keeps_blocks and (order := self._checkpoint.input_order(source.tensor)) is not None:
            self._weights.reorder_inputs(matrix, item, order.tolist())
        importance = self._request.importance.get(weight.name)
        step = footprint.round_up(1 + _CHUNK_VALUES // weight.columns, footprint.ROW_TILE)
        for start in range(0, weight.rows, step):
            stop = min(start + step, weight.rows)
            if keeps_blocks:
                rows = read_blocks(self._checkpoint, source, start, stop)
            else:
                rows = read_weight(self._checkpoint, weight, item, start, stop).view(np.uint8)
            yield self._weights.load_memory(
                matrix, item, encoding if keeps_blocks else "fp32", start, rows, importance
            )

    def _fill_from_file(
        self, matrix: _native.Matrix, weight: Weight, item: int, span: FileSpan
    ) -> _native.LoadResult:
        source = weight.sources[item]
        encoding = self._checkpoint.tensors[source.tensor].encoding
        stride = FORMATS[encoding].row_bytes(weight.columns)
        runs = [
            (span.offset + first * stride, last - first)
            for first, last in stored_runs(source, 0, weight.rows)
        ]
        importance = self._request.importance.get(weight.name)
        return self._read_file(matrix, item, encoding, span.path, runs, importance)

    def _read_file(
        self,
        matrix: _native.Matrix,
        item: int,
        encoding: str,
        path: Path,
        runs: list[tuple[int, int]],
        importance: Floats | None = None,
    ) -> _native.LoadResult:
        try:
            file = os.open(path, os.O_RDONLY)
        except OSError:
            return _native.LoadResult.unreadable
        try:
            return self._weights.load_file(
                matrix, item, encoding, file, runs, importance, self._monitor.check
            )
        finally:
            os.close(file)

    def _failure(self, result: _native.LoadResult, source: Source, plan: WeightPlan) -> Exception:
        if result == _native.LoadResult.not_finite:
            return NumericError(
                f"{source.tensor} holds values that are not finite.",
                "The checkpoint is damaged; fetch or convert it again.",
            )
        if result == _native.LoadResult.too_large:
            return NumericError(
                f"{source.tensor} holds values too large for {plan.format}.",
                "Choose q8align, bf16 or fp32.",
            )
        span = self._checkpoint.file_span(source.tensor)
        problem = "ends inside" if result == _native.LoadResult.cut_short else "cannot be read at"
        return CheckpointError(
            f"{span.path if span else self._checkpoint.name} {problem} {source.tensor}.",
            "It changed while loading, or the disk failed; check the file and load again.",
        )
