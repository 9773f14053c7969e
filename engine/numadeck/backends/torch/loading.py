"""Streams a plan's weights onto the device, a chunk of rows at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from numadeck.architectures.operations import RouteExperts
from numadeck.architectures.weights import Weight
from numadeck.backends.backend import LoadRequest
from numadeck.backends.torch.blocks import Planes, split_planes, unpack_groups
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
from numadeck.backends.torch.planes import Allocator, PlanarMatrix
from numadeck.backends.torch.transfers import staged, upload
from numadeck.backends.torch.unpacking import table_for
from numadeck.backends.torch.weight_rows import Chunk, Part, WeightRows, out_of_range
from numadeck.formats import FORMATS
from numadeck.hardware.accelerator import torch_dtype
from numadeck.monitor import Monitor
from numadeck.planning.torch_footprint import Storage, padded_stride, storage_of
from numadeck.settings import Format

_CHUNK_VALUES = 1 << 20
_DEVICE_CHUNK_VALUES = 1 << 22  # Each chunk costs an accelerator some tens of launches.

T = TypeVar("T")
Stacks = dict[tuple[Weight, ...], PlanarMatrix]


class Loader:
    """Loads each weight when an operation first asks for it."""

    def __init__(self, request: LoadRequest, monitor: Monitor) -> None:
        plan, program = request.plan, request.program
        self.device = torch.device(plan.device)
        self.dtype = torch_dtype(plan.dtype)
        self.buffers = program.buffers
        self.cache = plan.cache
        self._rows = WeightRows(request)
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
                plan.has_kernels,
            )
            for weight in program.weights
            if not weight.is_vector
        }
        self.fast_paths = self._checked_fast_paths()
        self._stacks: dict[Weight, Stacks] = {}  # By the experts' `up`.
        self.matrices: dict[tuple[Part, ...], Matrix] = {}
        # Of act-order stacks: for each matrix in turn, the input that each column belongs to.
        self.orders: dict[tuple[Weight, ...], Tensor] = {}
        self._vectors: dict[Weight, Tensor] = {}
        self._total = sum(sum(self._plans[w.name].shard_bytes) for w in program.weights)
        self._done = 0.0

    def stored_rows(self, weight: Weight) -> int:
        return self._storage[weight].rows

    def can_join(self, first: Part, second: Part) -> bool:
        """Whether two matrices are stored alike, so that one product can serve both."""
        if (first,) in self.matrices:
            return False  # It lies among its like, in a stack of experts.
        forms = [
            (replace(self._storage[part[0]], rows=0), self._rows.input_order(part))
            for part in (first, second)
        ]
        return forms[0] == forms[1]

    def vector(self, weight: Weight) -> Tensor:
        """In fp32."""
        if weight not in self._vectors:
            values = self._rows.values(Chunk((weight, 0), 0, 1, 0))
            self._vectors[weight] = torch.tensor(values[0]).to(self.device)
            self._advance((weight, 0), 1, 1)
        return self._vectors[weight]

    def matrix(self, parts: Sequence[Part]) -> Matrix:
        """The parts one below the other, each with its own padding rows."""
        key = tuple(parts)
        if key not in self.matrices:
            stored = self._storage[parts[0][0]]
            is_plain = FORMATS[stored.format].is_plain
            load = self._planar if stored.is_planar else self._plain if is_plain else self._packed
            matrix = load(key, stored)
            if order := self._rows.input_order(parts[0]):
                matrix = ReorderedMatrix(matrix, torch.tensor(order, device=self.device))
            self.matrices[key] = matrix
        return self.matrices[key]

    def stacks(self, op: RouteExperts) -> Stacks:
        """Each kind of the experts' matrices in one piece, where they are stored for the kernels.

        Gates and `up` share one if they are stored alike, and `down` comes last.
        """
        up = op.up.weight
        if up not in self._stacks and self._storage[up].is_planar:
            *wide, down = op.stacks
            orders = {each: self._input_orders(each) for each in op.stacks}
            is_alike = all(
                self._storage[each] == self._storage[up]
                and np.array_equal(orders[each], orders[up])
                for each in wide
            )
            groups = [tuple(wide)] if is_alike else [(each,) for each in wide]
            self._stacks[up] = {
                each: self._stack(each, orders[each[0]]) for each in (*groups, (down,))
            }
        return self._stacks.get(up, {})

    def readable(self, weight: Weight) -> ReadableMatrix:
        """An embedding, or a whole stack of heads."""
        matrix = self.matrix([(weight, item) for item in range(weight.count)])
        assert isinstance(matrix, ReadableMatrix)
        return matrix

    def _checked_fast_paths(self) -> tuple[str, ...]:
        kernels = sorted({KERNEL_NAMES[s.kernel] for s in self._storage.values() if s.kernel})
        on_cpu = [PIECEWISE_ATTENTION] if self.device.type == "cpu" else []
        wanted = (FUSED_ATTENTION, *on_cpu, FUSED_NORM, *kernels)
        return checked_fast_paths(wanted, self.device, self.dtype, self._monitor)

    def _input_orders(self, weight: Weight) -> NDArray[np.int32]:
        """[matrices, columns], or no rows if all have the natural order."""
        orders = np.empty((0, weight.columns), np.int32)
        for item in range(weight.count):
            if order := self._rows.input_order((weight, item)):
                if not len(orders):
                    orders = np.tile(np.arange(weight.columns, dtype=np.int32), (weight.count, 1))
                orders[item] = order
        return orders

    def _stack(self, weights: tuple[Weight, ...], orders: NDArray[np.int32]) -> PlanarMatrix:
        parts, rows = [(w, item) for w in weights for item in range(w.count)], weights[0].rows
        stack = self._planar(parts, self._storage[weights[0]])
        if len(orders):
            self.orders[weights] = torch.from_numpy(orders).to(self.device)
        for at, part in enumerate(parts):
            own: Matrix = stack.narrowed(slice(at * rows, (at + 1) * rows))
            if len(orders):
                own = ReorderedMatrix(own, self.orders[weights][part[1]])
            self.matrices[(part,)] = own
        return stack

    def _planar(self, parts: Sequence[Part], stored: Storage) -> PlanarMatrix:
        matrix = self._unfilled(parts, partial(torch.empty, device=self.device))
        read = self._rows.values if FORMATS[stored.format].is_plain else self._rows.blocks
        sound = []
        for chunk, rows in self._read(parts, lambda chunk: staged(read(chunk), self.device)):
            matrix.fill(chunk.row, upload(rows, self.device))
            values = matrix.read(slice(chunk.row, chunk.row + len(rows)), torch.float32)
            sound.append((chunk.part, values.isfinite().all()))
        _require_sound(sound, stored.format)
        return matrix

    def _unfilled(self, parts: Sequence[Part], make: Allocator) -> PlanarMatrix:
        first, rows = parts[0][0], sum(weight.rows for weight, _ in parts)
        format = self._storage[first].format
        return PlanarMatrix.empty(format, rows, first.columns, make, self._factors(parts))

    def _plain(self, parts: Sequence[Part], stored: Storage) -> Matrix:
        assert stored.format in ("fp32", "fp16", "bf16")
        shape = sum(self.stored_rows(weight) for weight, _ in parts), stored.columns
        outer, inner = shape[::-1] if stored.transposed else shape
        stride = padded_stride(inner) if stored.pad_stride else inner
        values = torch.zeros(outer, stride, dtype=torch_dtype(stored.format), device=self.device)
        values = values[:, :inner].t() if stored.transposed else values[:, :inner]
        sound = []
        for chunk, rows in self._read(parts, lambda c: staged(self._rows.values(c), self.device)):
            own = values[chunk.row : chunk.row + len(rows)].copy_(upload(rows, self.device))
            sound += [] if stored.format == "fp32" else [(chunk.part, own.isfinite().all())]
        _require_sound(sound, stored.format)
        return PlainMatrix(values)

    def _packed(self, parts: Sequence[Part], stored: Storage) -> Matrix:
        rows = sum(self.stored_rows(weight) for weight, _ in parts)
        blocks = stored.columns // FORMATS[stored.format].block_values
        planes: Planes = ()
        table, sound = table_for(stored.format), []
        for chunk, raw in self._read(parts, self._rows.blocks):
            fields = split_planes(raw, stored.format)
            planes = planes or tuple(
                torch.zeros(rows, blocks, field.shape[2], dtype=field.dtype, device=self.device)
                for field in fields
            )
            floats = [field for field in fields if field.is_floating_point()]
            if len(fields) == 1:
                _, scales, offsets = unpack_groups(fields, stored.format, table)
                floats = [scales if offsets is None else scales + offsets]
            sound += [(chunk.part, each.isfinite().all()) for each in floats]
            for plane, field in zip(planes, fields, strict=True):
                plane[chunk.row : chunk.row + len(field), : field.shape[1]] = field.to(self.device)
        _require_sound(sound, stored.format)
        columns = parts[0][0].columns
        if stored.kernel is None or KERNEL_NAMES[stored.kernel] not in self.fast_paths:
            return BlockMatrix(planes, stored.format, columns, self._factors(parts))
        if stored.kernel == "int8":
            return Int8Matrix(planes, columns, self.dtype)
        return Int4Matrix(planes, stored.format, columns, self.dtype)

    def _factors(self, parts: Sequence[Part]) -> Tensor | None:
        factors = [self._rows.factor(part) for part in parts]
        if set(factors) == {1}:
            return None
        rows = torch.tensor([self.stored_rows(weight) for weight, _ in parts])
        return torch.tensor(factors).repeat_interleave(rows).unsqueeze(1).to(self.device)

    def _read(self, parts: Sequence[Part], read: Callable[[Chunk], T]) -> Iterator[tuple[Chunk, T]]:
        size = _CHUNK_VALUES if self.device.type == "cpu" else _DEVICE_CHUNK_VALUES
        chunks, row = [], 0
        for part in parts:
            rows, step = part[0].rows, max(1, size // part[0].columns)
            chunks += [
                Chunk(part, at, min(at + step, rows), row + at) for at in range(0, rows, step)
            ]
            row += self.stored_rows(part[0])
        for chunk, result in zip(chunks, self._rows.ahead(read, chunks), strict=True):
            self._monitor.check()
            yield chunk, result
            self._advance(chunk.part, chunk.stop - chunk.start, chunk.stop)

    def _advance(self, part: Part, rows: int, stop: int) -> None:
        weight, item = part
        size = sum(self._plans[weight.name].shard_bytes)
        self._done += size * rows / (weight.count * weight.rows)
        self._monitor.progress("Loading weights", min(round(self._done), self._total), self._total)
        if (item + 1, stop) == (weight.count, weight.rows):
            self._monitor.weight_loaded(weight.name)


def _require_sound(verdicts: Sequence[tuple[Part, Tensor]], format: Format) -> None:
    """Asked at the end of a matrix, so that the host need not wait for each chunk."""
    for part, is_finite in verdicts:
        if not is_finite:
            raise out_of_range(part, format)
