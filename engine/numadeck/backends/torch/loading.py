"""Streams a plan's weights onto the device, a chunk of rows at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from numadeck.architectures.reading import block_factor, read_blocks, read_weight
from numadeck.architectures.weights import Weight
from numadeck.arrays import Floats
from numadeck.backends.backend import LoadRequest
from numadeck.backends.torch.blocks import Planes, quantize, split_planes, unpack_groups
from numadeck.backends.torch.fast_paths import (
    FUSED_ATTENTION,
    FUSED_NORM,
    KERNEL_NAMES,
    PIECEWISE_ATTENTION,
    checked_fast_paths,
)
from numadeck.backends.torch.matrices import (
    BlockMatrix,
    Int4Matrix,
    Int8Matrix,
    Matrix,
    PlainMatrix,
    ReadableMatrix,
    ReorderedMatrix,
)
from numadeck.backends.torch.unpacking import table_for
from numadeck.checkpoints.files import ModelFiles
from numadeck.errors import NumericError
from numadeck.formats import FORMATS
from numadeck.hardware.accelerator import torch_dtype
from numadeck.monitor import Monitor
from numadeck.planning.torch_footprint import Storage, padded_stride, storage_of
from numadeck.settings import Format

_CHUNK_VALUES = 1 << 20

Part = tuple[Weight, int]  # One matrix of a weight's stack.


class Loader:
    """Loads each weight when an operation first asks for it."""

    def __init__(self, request: LoadRequest, monitor: Monitor) -> None:
        plan, program = request.plan, request.program
        self.device = torch.device(plan.device)
        self.dtype = torch_dtype(plan.dtype)
        self.buffers = program.buffers
        self._request = request
        self._monitor = monitor
        self._plans = {weight.name: weight for weight in plan.weights}
        self._storage = {
            weight: storage_of(
                weight,
                self._plans[weight.name].format,
                program,
                request.settings,
                self.device.type,
                plan.dtype,
            )
            for weight in program.weights
            if not weight.is_vector
        }
        kernels = sorted({KERNEL_NAMES[s.kernel] for s in self._storage.values() if s.kernel})
        on_cpu = [PIECEWISE_ATTENTION] if self.device.type == "cpu" else []
        wanted = (FUSED_ATTENTION, *on_cpu, FUSED_NORM, *kernels)
        self.fast_paths = checked_fast_paths(wanted, self.device, self.dtype, monitor)
        self.matrices: dict[tuple[Part, ...], Matrix] = {}
        self._vectors: dict[Weight, Tensor] = {}
        self._total = sum(sum(self._plans[w.name].shard_bytes) for w in program.weights)
        self._done = 0.0

    def stored_rows(self, weight: Weight) -> int:
        return self._storage[weight].rows

    def can_join(self, first: Part, second: Part) -> bool:
        """Whether two matrices are stored alike, so that one product can serve both."""
        forms = [
            (replace(self._storage[part[0]], rows=0), self._input_order(part))
            for part in (first, second)
        ]
        return forms[0] == forms[1]

    def vector(self, weight: Weight) -> Tensor:
        """In fp32."""
        if weight not in self._vectors:
            self._vectors[weight] = torch.tensor(self._values((weight, 0), 0, 1)[0]).to(self.device)
            self._advance((weight, 0), 1, 1)
        return self._vectors[weight]

    def matrix(self, parts: Sequence[Part]) -> Matrix:
        """The parts one below the other, each with its own padding rows."""
        key = tuple(parts)
        if key not in self.matrices:
            stored = self._storage[parts[0][0]]
            is_plain = FORMATS[stored.format].is_plain
            matrix = (self._plain if is_plain else self._packed)(key, stored)
            if order := self._input_order(parts[0]):
                matrix = ReorderedMatrix(matrix, torch.tensor(order, device=self.device))
            self.matrices[key] = matrix
        return self.matrices[key]

    def readable(self, weight: Weight) -> ReadableMatrix:
        """An embedding, or a whole stack of heads."""
        matrix = self.matrix([(weight, item) for item in range(weight.count)])
        assert isinstance(matrix, ReadableMatrix)
        return matrix

    def _plain(self, parts: Sequence[Part], stored: Storage) -> Matrix:
        assert stored.format in ("fp32", "fp16", "bf16")
        shape = sum(self.stored_rows(weight) for weight, _ in parts), stored.columns
        outer, inner = shape[::-1] if stored.transposed else shape
        stride = padded_stride(inner) if stored.pad_stride else inner
        values = torch.zeros(outer, stride, dtype=torch_dtype(stored.format), device=self.device)
        values = values[:, :inner].t() if stored.transposed else values[:, :inner]
        for part, start, stop, row in self._chunks(parts):
            chunk = torch.from_numpy(self._values(part, start, stop)).to(values.dtype)
            if stored.format != "fp32":
                _check_range(chunk, part, stored.format)
            values[row : row + len(chunk)] = chunk.to(self.device)
        return PlainMatrix(values)

    def _packed(self, parts: Sequence[Part], stored: Storage) -> Matrix:
        rows = sum(self.stored_rows(weight) for weight, _ in parts)
        blocks = stored.columns // FORMATS[stored.format].block_values
        planes: Planes = ()
        table = table_for(stored.format)
        for part, start, stop, row in self._chunks(parts):
            chunk = self._blocks(part, start, stop, stored.format)
            planes = planes or tuple(
                torch.zeros(rows, blocks, field.shape[2], dtype=field.dtype, device=self.device)
                for field in chunk
            )
            if len(chunk) == 1:
                _, scales, offsets = unpack_groups(chunk, stored.format, table)
                _check_range(scales if offsets is None else scales + offsets, part, stored.format)
            for plane, field in zip(planes, chunk, strict=True):
                if field.is_floating_point():
                    _check_range(field, part, stored.format)
                plane[row : row + len(field), : field.shape[1]] = field.to(self.device)
        columns = parts[0][0].columns
        if stored.kernel is None or KERNEL_NAMES[stored.kernel] not in self.fast_paths:
            return BlockMatrix(planes, stored.format, columns, self._factors(parts))
        if stored.kernel == "int8":
            return Int8Matrix(planes, columns, self.dtype)
        return Int4Matrix(planes, stored.format, columns, self.dtype)

    def _factors(self, parts: Sequence[Part]) -> Tensor | None:
        checkpoint = self._request.checkpoint
        factors = [
            block_factor(checkpoint, weight.sources[item])
            if self._keeps_blocks((weight, item))
            else 1.0
            for weight, item in parts
        ]
        if set(factors) == {1}:
            return None
        rows = torch.tensor([self.stored_rows(weight) for weight, _ in parts])
        return torch.tensor(factors).repeat_interleave(rows).unsqueeze(1).to(self.device)

    def _chunks(self, parts: Sequence[Part]) -> Iterator[tuple[Part, int, int, int]]:
        """Row ranges of each part, with the row of the joined matrix where each belongs."""
        offset = 0
        for part in parts:
            weight = part[0]
            step = max(1, _CHUNK_VALUES // weight.columns)
            for start in range(0, weight.rows, step):
                self._monitor.check()
                stop = min(start + step, weight.rows)
                yield part, start, stop, offset + start
                self._advance(part, stop - start, stop)
            offset += self.stored_rows(weight)

    def _advance(self, part: Part, rows: int, stop: int) -> None:
        weight, item = part
        size = sum(self._plans[weight.name].shard_bytes)
        self._done += size * rows / (weight.count * weight.rows)
        self._monitor.progress("Loading weights", min(round(self._done), self._total), self._total)
        if (item + 1, stop) == (weight.count, weight.rows):
            self._monitor.weight_loaded(weight.name)

    def _values(self, part: Part, start: int, stop: int) -> Floats:
        weight, item = part
        values = read_weight(self._request.checkpoint, weight, item, start, stop)
        if not np.isfinite(values).all():
            raise NumericError(
                f"{weight.sources[item].tensor} holds values that are not finite.",
                "The checkpoint is damaged; fetch or convert it again.",
            )
        return np.require(values, np.float32, ("C", "W"))

    def _keeps_blocks(self, part: Part) -> bool:
        """Whether the checkpoint's own blocks go to the device as they are."""
        source, format = part[0].sources[part[1]], self._storage[part[0]].format
        encoding = self._request.checkpoint.tensors[source.tensor].encoding
        return source.is_as_stored and encoding == format and not FORMATS[format].is_plain

    def _input_order(self, part: Part) -> list[int]:
        """Empty for the natural order."""
        if not self._keeps_blocks(part):
            return []
        order = self._request.checkpoint.input_order(part[0].sources[part[1]].tensor)
        return [] if order is None else list(order.tolist())

    def _blocks(self, part: Part, start: int, stop: int, format: Format) -> Planes:
        weight, item = part
        if path := self._request.rounded.get(weight.name):
            size = FORMATS[format].row_bytes(weight.columns)
            span = (item * weight.rows + start) * size, (stop - start) * size
            blocks = ModelFiles(path.parent, path.name).read_array(path.name, *span)
            return split_planes(blocks.reshape(-1, size), format)
        if self._keeps_blocks(part):
            blocks = read_blocks(self._request.checkpoint, weight.sources[item], start, stop)
            return split_planes(np.require(blocks, requirements="W"), format)
        importance = self._request.importance.get(weight.name)
        try:
            return quantize(self._values(part, start, stop), format, importance)
        except OverflowError:
            raise _out_of_range(part, format) from None


def _check_range(values: Tensor, part: Part, format: Format) -> None:
    if not values.isfinite().all():
        raise _out_of_range(part, format)


def _out_of_range(part: Part, format: Format) -> NumericError:
    weight, item = part
    return NumericError(
        f"{weight.sources[item].tensor} has values that {format} cannot hold.",
        "Load it as bf16, q8align or fp32.",
    )
