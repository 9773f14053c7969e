"""Matrices on the device, in each form that they are stored in."""

from abc import ABC, abstractmethod
from functools import cache

import torch
from torch import Tensor

from numadeck.backends.torch.blocks import Planes, dequantize, unpack_groups
from numadeck.backends.torch.unpacking import table_for
from numadeck.planning.torch_footprint import INT4_COLUMNS, unpack_limit
from numadeck.settings import Format

# With more tokens than this, unpacking once and using the ordinary matmul is faster.
_INT8_TOKENS = 4


class Matrix(ABC):
    """[rows, columns]. Padding rows show in results; padding columns never do."""

    columns: int

    @abstractmethod
    def multiply(self, inputs: Tensor) -> Tensor:
        """[n, columns] inputs times the transposed matrix, in the inputs' dtype."""

    @abstractmethod
    def tensors(self) -> tuple[Tensor, ...]:
        """What the matrix holds on the device."""


class ReadableMatrix(Matrix):
    """A matrix whose rows can be unpacked, which is also how it multiplies by default."""

    def __init__(self, rows: int, columns: int, device: torch.device) -> None:
        self.columns = columns
        step = max(1, unpack_limit(device.type) // columns)
        self._chunks = [(start, min(start + step, rows)) for start in range(0, rows, step)]

    @abstractmethod
    def read(self, rows: slice | Tensor, dtype: torch.dtype) -> Tensor:
        """A range of rows, or those with the given indices."""

    def multiply(self, inputs: Tensor) -> Tensor:
        parts = [
            inputs.mm(self.read(slice(start, stop), inputs.dtype).t())
            for start, stop in self._chunks
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


class PlainMatrix(ReadableMatrix):
    """Floating-point values. The layout lives in the strides of `values`."""

    def __init__(self, values: Tensor) -> None:
        super().__init__(values.shape[0], values.shape[1], values.device)
        self._by_input = values.t()

    def tensors(self) -> tuple[Tensor, ...]:
        return (self._by_input,)

    def read(self, rows: slice | Tensor, dtype: torch.dtype) -> Tensor:
        return self._by_input.t()[rows].to(dtype)

    def multiply(self, inputs: Tensor) -> Tensor:
        if self._by_input.dtype == inputs.dtype:
            return inputs.mm(self._by_input)
        if self._by_input.dtype == torch.float32:
            return inputs.float().mm(self._by_input).to(inputs.dtype)
        return super().multiply(inputs)


class BlockMatrix(ReadableMatrix):
    """Quantized blocks, unpacked a chunk at a time for each product."""

    def __init__(
        self, planes: Planes, format: Format, columns: int, factors: Tensor | None = None
    ) -> None:
        """`factors` has one for each row."""
        super().__init__(len(planes[0]), columns, planes[0].device)
        self._table = table_on(format, planes[0].device)
        self._factors = factors
        self._planes = planes
        self._format = format

    def tensors(self) -> tuple[Tensor, ...]:
        return self._planes

    def read(self, rows: slice | Tensor, dtype: torch.dtype) -> Tensor:
        chosen = tuple([plane[rows] for plane in self._planes])
        values = dequantize(chosen, self._format, torch.float32, self._table)[:, : self.columns]
        return (values if self._factors is None else values * self._factors[rows]).to(dtype)


class Int8Matrix(ReadableMatrix):
    """8-bit blocks for torch's int8 matmul.

    That takes one scale for a row, so each column of blocks is stored as a matrix of its own.
    """

    def __init__(self, planes: Planes, columns: int, dtype: torch.dtype) -> None:
        codes, scales = planes
        super().__init__(len(codes), columns, codes.device)
        self._codes = codes.transpose(0, 1).contiguous()
        self._scales = scales.squeeze(2).t().to(dtype).contiguous()
        self._padding = 32 * len(self._codes) - columns

    def tensors(self) -> tuple[Tensor, ...]:
        return self._codes, self._scales

    def read(self, rows: slice | Tensor, dtype: torch.dtype) -> Tensor:
        codes = self._codes[:, rows].transpose(0, 1).contiguous()
        values = codes.to(dtype).mul_(self._scales[:, rows].t().unsqueeze(2))
        return values.flatten(1)[:, : self.columns]

    def multiply(self, inputs: Tensor) -> Tensor:
        if inputs.shape[0] > _INT8_TOKENS:
            return super().multiply(inputs)
        pieces = torch.unflatten(_padded(inputs, self._padding), 1, (-1, 32))
        pieces = pieces.transpose(0, 1).contiguous()
        blocks = zip(pieces.unbind(), self._codes.unbind(), self._scales.unbind(), strict=True)
        return torch.stack([torch._weight_int8pack_mm(*block) for block in blocks]).sum(0)


class Int4Matrix(Matrix):
    """4-bit groups of 32 in the order of torch's int4 matmul: (code - 8) · scale + zero."""

    def __init__(self, planes: Planes, format: Format, columns: int, dtype: torch.dtype) -> None:
        self.columns = columns
        self._on_cpu = planes[0].device.type == "cpu"
        # The CPU's order interleaves 64 rows, so chunks must not cut through those.
        step = max(1, unpack_limit("cpu") // columns // 64) * 64
        packed, factors = [], []
        for chunk in zip(*(torch.split(plane, step) for plane in planes), strict=True):
            codes, scales, offsets = unpack_groups(chunk, format)
            assert offsets is not None
            packed.append(self._pack(codes.flatten(1)))
            factors.append(torch.cat((scales, offsets + 8 * scales), 2).to(dtype))
        self._packed = torch.cat(packed)
        self._factors = torch.cat(factors).transpose(0, 1).contiguous()
        self._padding = 32 * len(self._factors) - columns

    def tensors(self) -> tuple[Tensor, ...]:
        return self._packed, self._factors

    def multiply(self, inputs: Tensor) -> Tensor:
        inputs = _padded(inputs, self._padding).contiguous()
        if self._on_cpu:
            return torch._weight_int4pack_mm_for_cpu(inputs, self._packed, 32, self._factors)
        return torch._weight_int4pack_mm(inputs, self._packed, 32, self._factors)

    def _pack(self, codes: Tensor) -> Tensor:
        if self._on_cpu:
            return torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
        inner_tiles = 8 if codes.shape[1] % INT4_COLUMNS == 0 else 2
        pairs = (codes[:, ::2] << 4) | codes[:, 1::2]
        return torch._convert_weight_to_int4pack(pairs.contiguous(), inner_tiles)


class ReorderedMatrix(ReadableMatrix):
    """A matrix whose column j belongs to input `order[j]`, as act-order quantizers leave it."""

    def __init__(self, stored: Matrix, order: Tensor) -> None:
        self.columns = stored.columns
        self.stored = stored
        self.order = order

    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.stored.tensors(), self.order)

    def read(self, rows: slice | Tensor, dtype: torch.dtype) -> Tensor:
        assert isinstance(self.stored, ReadableMatrix)
        return self.stored.read(rows, dtype)[:, self.order.argsort()]

    def multiply(self, inputs: Tensor) -> Tensor:
        return self.stored.multiply(inputs[:, self.order])


@cache
def table_on(format: Format, device: torch.device) -> Tensor:
    return table_for(format).to(device)


def _padded(inputs: Tensor, columns: int) -> Tensor:
    return torch.nn.functional.pad(inputs, (0, columns)) if columns else inputs
