"""Experts that live on the host, and visit the device layer by layer during a long prompt."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from numadeck.architectures.operations import RouteExperts
from numadeck.architectures.weights import Weight
from numadeck.arrays import Bytes
from numadeck.backends.backend import LoadRequest
from numadeck.backends.torch.assembly import Loaded, load_operations
from numadeck.backends.torch.kernel_check import drop_faulty_kernels
from numadeck.backends.torch.loading import Loader, Stacks
from numadeck.backends.torch.network import Network
from numadeck.backends.torch.operations import Operation, Values
from numadeck.backends.torch.planes import PlanarMatrix
from numadeck.backends.torch.transfers import Marker, current, host_buffer, is_pinned_for, upload
from numadeck.backends.torch.weight_rows import Part
from numadeck.formats import row_bytes
from numadeck.monitor import Monitor, Quiet
from numadeck.planning.footprint import round_up
from numadeck.planning.offload import STREAMED_CHUNK
from numadeck.planning.plan import LoadPlan
from numadeck.planning.torch_footprint import Storage, planar_row_bytes

ReadStack = Callable[[str, int, Bytes], None]  # Fills rows from a weight's matrices, from one on.

_ALIGNMENT = 256
_MOST_PLANES = 18  # Of one layer.


class Visitors:
    """Layers take turns in two rooms, so that one's experts arrive while the other's compute."""

    def __init__(
        self,
        model: Network,
        home: LoadPlan,
        host: LoadRequest,
        operations: Sequence[RouteExperts],
        read: ReadStack,
        monitor: Monitor,
    ) -> None:
        self._model, self._read, self._device = model, read, model.device
        layers = tuple((op,) for op in operations)
        program = replace(host.program, prologue=(), layers=layers, epilogue=(), legs=())
        self._plan = structs.replace(home, weights=host.plan.weights, has_kernels=True)
        loader = _RoomLoader(replace(host, program=program, plan=self._plan), Quiet(monitor))
        self._loaded = load_operations(program, loader, model.has_kernels)
        self._stacks = [loader.stacks(op) for op in operations]
        self._turns = {op.up.weight: turn for turn, op in enumerate(operations)}
        sizes = (_matrix_bytes(w, m) for own in self._stacks for ws, m in own.items() for w in ws)
        largest = max(STREAMED_CHUNK, *sizes)
        self._chunks = [
            (host_buffer((largest,), torch.uint8, self._device), Marker(self._device))
            for _ in range(2)
        ]
        self._vacated = Marker(self._device).place(), Marker(self._device).place()
        self._stream: Any = None
        if is_pinned_for(self._device):
            self._stream = torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
        with current(self._device):
            self.fetch(operations[0])
            drop_faulty_kernels(model, self._plan, self._loaded[:1], Quiet(monitor))
            self._vacated[0].place()

    def fetch(self, op: RouteExperts) -> Marker:
        """The host rearranges a chunk on all its threads while the link carries the one before."""
        turn = self._turns[op.up.weight]
        with self._beside():
            self._vacated[turn % 2].hold_stream()
            for weights, matrix in self._stacks[turn].items():
                for place, weight in enumerate(weights):
                    self._fetch_stack(weight, matrix, place * weight.count * weight.rows)
            arrived = Marker(self._device).place()
        arrived.hold_stream()
        return arrived

    def run(self, op: RouteExperts, values: Values) -> None:
        turn = self._turns[op.up.weight]
        loaded: Loaded = self._loaded[turn]
        with current(self._device):
            self.fetch(op)
            for step in loaded.steps(self._model.dropped):
                assert isinstance(step, Operation)
                step(values)
            self._vacated[turn % 2].place()

    def _fetch_stack(self, weight: Weight, matrix: PlanarMatrix, row: int) -> None:
        size = _matrix_bytes(weight, matrix)
        step = len(self._chunks[0][0]) // size
        for first in range(0, weight.count, step):
            self._chunks.reverse()
            buffer, sent = self._chunks[0]
            count = min(step, weight.count - first)
            rows = buffer[: count * size].view(count * weight.rows, -1)
            sent.wait()
            self._read(weight.name, first, rows.numpy())
            arriving = upload(rows, self._device)
            sent.place()
            matrix.fill(row + first * weight.rows, arriving)

    def _beside(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()


class _RoomLoader(Loader):
    """Its stacks are views of the two rooms, and hold nothing until they are fetched."""

    def __init__(self, request: LoadRequest, monitor: Monitor) -> None:
        super().__init__(request, monitor)

        def size(weight: Weight) -> int:
            format = self._storage[weight].format
            return weight.count * weight.rows * planar_row_bytes(format, weight.columns)

        largest = max(sum(map(size, op.stacks)) for op in request.program.routings)
        shape = (largest + _MOST_PLANES * _ALIGNMENT,)
        self._rooms = [torch.empty(shape, dtype=torch.uint8, device=self.device) for _ in range(2)]
        self._free = self._rooms[0]

    def stacks(self, op: RouteExperts) -> Stacks:
        self._free = self._rooms[len(self._stacks) % 2]
        return super().stacks(op)

    def _checked_fast_paths(self) -> tuple[str, ...]:
        return ()  # Experts use none.

    def _planar(self, parts: Sequence[Part], stored: Storage) -> PlanarMatrix:
        return self._unfilled(parts, self._carve)

    def _carve(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        own, self._free = self._free[:size], self._free[round_up(size, _ALIGNMENT) :]
        return own.view(dtype).view(shape)


def _matrix_bytes(weight: Weight, matrix: PlanarMatrix) -> int:
    return weight.rows * row_bytes(matrix.format, weight.columns)
