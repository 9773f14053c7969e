"""Matrices as the Triton kernels read them. Formats of 4 to 8 bits all become the same few planes.

A row is cut into groups of 32 values. With b bits in `words`, value j · b + i of a group is field j
of its word i. Bit v of a word in `highs` is one more bit of value v. Then

    value = (level(code) - offset) · scale · factor + floor · floor_factor

Plain floats, and the blocks of the narrower formats, lie in `words` as they are.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from numadeck.backends.torch.blocks import dequantize
from numadeck.backends.torch.matrices import ReadableMatrix, table_on
from numadeck.backends.torch.unpacking import LEVELS, bit_fields, five_bits, six_bit_factors
from numadeck.formats import FORMATS, Format
from numadeck.hardware.accelerator import torch_dtype

Allocator = Callable[..., Tensor]  # Takes a shape, and `dtype` as a keyword.


class Planes(NamedTuple):
    words: Tensor  # [rows, groups, bits]
    highs: Tensor | None = None  # [rows, groups, further bits]
    scales: Tensor | None = None  # [rows, blocks]
    factors: Tensor | None = None  # int8 [rows, groups or half groups]; nvfp4's are 8-bit floats.
    floors: Tensor | None = None  # [rows, blocks]
    floor_factors: Tensor | None = None  # int8 [rows, groups]


class Coding(NamedTuple):
    bits: int
    offset: int = 0
    highs: int = 0
    factors: int = 0  # In a group.
    has_floors: bool = False
    scale_dtype: torch.dtype | None = torch.float16


CODINGS: dict[Format, Coding] = {
    "q8_0": Coding(8, 128),
    "q8align": Coding(8, 128, scale_dtype=torch.float32),
    "q6_k": Coding(4, 32, highs=2, factors=2),
    "q5_k": Coding(4, highs=1, factors=1, has_floors=True),
    "q5_1": Coding(4, highs=1, has_floors=True),
    "q5_0": Coding(4, 16, highs=1),
    "q4_k": Coding(4, factors=1, has_floors=True),
    "q4_1": Coding(4, has_floors=True),
    "q4_0": Coding(4, 8),
    "iq4_nl": Coding(4),
    "iq4_xs": Coding(4, factors=1),
    "mxfp4": Coding(4, scale_dtype=torch.bfloat16),
    "nvfp4": Coding(4, factors=2, scale_dtype=None),
}


class PlanarMatrix(ReadableMatrix):
    """Without the kernels it multiplies like any other: by unpacking a chunk at a time."""

    def __init__(
        self, planes: Planes, format: Format, columns: int, row_factors: Tensor | None = None
    ) -> None:
        super().__init__(len(planes.words), columns, planes.words.device)
        self.planes, self.format, self.row_factors = planes, format, row_factors
        self.table = table_on(format, planes.words.device)

    @classmethod
    def empty(
        cls, format: Format, rows: int, columns: int, make: Allocator, row_factors: Tensor | None
    ) -> "PlanarMatrix":
        shapes = _shapes(format, columns)
        planes = {
            name: make((rows, *shape), dtype=dtype) for name, (shape, dtype) in shapes.items()
        }
        return cls(Planes(**planes), format, columns, row_factors)

    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(plane for plane in self.planes if plane is not None)

    def narrowed(self, rows: slice | Tensor) -> "PlanarMatrix":
        planes = Planes._make(None if plane is None else plane[rows] for plane in self.planes)
        factors = None if self.row_factors is None else self.row_factors[rows]
        return PlanarMatrix(planes, self.format, self.columns, factors)

    def fill(self, row: int, stored: Tensor) -> None:
        """From rows on the device: floats, or bytes as GGUF has them."""
        info = FORMATS[self.format]
        if info.is_plain:
            fields = [stored.view(self.planes.words.dtype) if stored.itemsize == 1 else stored]
        else:
            blocks = stored.view(len(stored), -1, info.block_bytes)
            fields = _rearranged(blocks, self.format) if self.format in CODINGS else [blocks]
        for plane, field in zip(self.tensors(), fields, strict=True):
            own = plane[row : row + len(stored)]
            own.copy_(field.reshape(own.shape))

    def read(self, rows: slice | Tensor, dtype: torch.dtype) -> Tensor:
        own = self.narrowed(rows)
        if FORMATS[self.format].is_plain:
            values = own.planes.words
        elif self.format in CODINGS:
            values = _decoded(own.planes, self.format, self.table)
        else:
            values = dequantize((own.planes.words,), self.format, torch.float32, self.table)
        values = values[:, : self.columns]
        return (values if own.row_factors is None else values * own.row_factors).to(dtype)


def _shapes(format: Format, columns: int) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """Of one row in each plane."""
    info = FORMATS[format]
    if format in ("fp32", "fp16", "bf16"):
        return {"words": ((columns,), torch_dtype(format))}
    blocks = -(-columns // info.block_values)
    if (coding := CODINGS.get(format)) is None:
        return {"words": ((blocks, info.block_bytes), torch.uint8)}
    groups = blocks * info.block_values // 32
    shapes = {
        "words": ((groups, coding.bits), torch.int32),
        "highs": ((groups, coding.highs), torch.int32),
        "scales": ((blocks * bool(coding.scale_dtype),), coding.scale_dtype or torch.float16),
        "factors": ((groups * coding.factors,), torch.int8),
        "floors": ((blocks * coding.has_floors,), torch.float16),
        "floor_factors": ((groups * coding.has_floors * coding.factors,), torch.int8),
    }
    return {name: own for name, own in shapes.items() if all(own[0])}


def _rearranged(raw: Tensor, format: Format) -> list[Tensor]:
    codes, *rest = _FIELDS[format](raw)
    codes, coding = codes.reshape(len(raw), -1, 32), CODINGS[format]
    if coding.bits == 8:
        return [_as_words(torch.unflatten(codes ^ 128, 2, (4, 8))), *rest]
    nibbles = torch.unflatten(codes & 15, 2, (4, 2, 4))
    planes = [_as_words(nibbles[:, :, :, 0] | nibbles[:, :, :, 1] << 4)]
    if coding.highs:
        places = torch.arange(8, dtype=torch.uint8, device=raw.device)
        bits = torch.stack([codes >> 4 + at & 1 for at in range(coding.highs)], 2)
        octets = (torch.unflatten(bits, 3, (4, 8)) << places).sum(4, dtype=torch.uint8)
        planes.append(octets.view(torch.int32))
    return planes + rest


def _as_words(octets: Tensor) -> Tensor:
    """From [rows, groups, byte of a word, word]."""
    return octets.transpose(2, 3).contiguous().view(torch.int32)


def _half(raw: Tensor, at: int) -> Tensor:
    return _viewed(raw[..., at : at + 2], torch.float16)


def _viewed(octets: Tensor, dtype: torch.dtype) -> Tensor:
    return octets.clone(memory_format=torch.contiguous_format).view(dtype)


def _k_fields(raw: Tensor, codes: Tensor) -> list[Tensor]:
    factors, floor_factors = six_bit_factors(raw)
    return [codes, _half(raw, 0), factors, -_half(raw, 2), floor_factors]


def _iq4_xs(raw: Tensor) -> list[Tensor]:
    factors = bit_fields(raw[..., 4:8], 4, 1) | bit_fields(raw[..., 2:4], 2, 1) << 4
    return [bit_fields(raw[..., 8:], 4, 16), _half(raw, 0), factors.to(torch.int8) - 32]


# The codes as bytes, and then the planes from `scales` on.
_FIELDS: dict[Format, Callable[[Tensor], list[Tensor]]] = {
    "q8_0": lambda raw: [raw[..., 2:], _half(raw, 0)],
    "q8align": lambda raw: [raw[..., :32], _viewed(raw[..., 32:], torch.float32)],
    "q6_k": lambda raw: [
        bit_fields(raw[..., :128], 4, 64) | bit_fields(raw[..., 128:192], 2, 32) << 4,
        _half(raw, 208),
        raw[..., 192:208].view(torch.int8),
    ],
    "q5_k": lambda raw: _k_fields(
        raw, bit_fields(raw[..., 48:], 4, 32) | bit_fields(raw[..., 16:48], 1, 32) << 4
    ),
    "q5_1": lambda raw: [five_bits(raw[..., 4:]), _half(raw, 0), _half(raw, 2)],
    "q5_0": lambda raw: [five_bits(raw[..., 2:]), _half(raw, 0)],
    "q4_k": lambda raw: _k_fields(raw, bit_fields(raw[..., 16:], 4, 32)),
    "q4_1": lambda raw: [bit_fields(raw[..., 4:], 4, 16), _half(raw, 0), _half(raw, 2)],
    "q4_0": lambda raw: [bit_fields(raw[..., 2:], 4, 16), _half(raw, 0)],
    "iq4_nl": lambda raw: [bit_fields(raw[..., 2:], 4, 16), _half(raw, 0)],
    "iq4_xs": _iq4_xs,
    "mxfp4": lambda raw: [bit_fields(raw[..., 1:], 4, 16), (raw[..., :1].float() - 128).exp2()],
    "nvfp4": lambda raw: [bit_fields(raw[..., 4:], 4, 8), raw[..., :4].view(torch.int8)],
}


def _decoded(planes: Planes, format: Format, table: Tensor) -> Tensor:
    coding, device = CODINGS[format], planes.words.device
    shifts = torch.arange(0, 32, coding.bits, dtype=torch.int32, device=device).unsqueeze(1)
    codes = (planes.words.unsqueeze(2) >> shifts & (1 << coding.bits) - 1).flatten(2)
    for at, high in enumerate(() if planes.highs is None else planes.highs.unbind(2)):
        places = torch.arange(32, dtype=torch.int32, device=device)
        codes = codes | (high.unsqueeze(2) >> places & 1) << 4 + at
    values = (table[codes] if format in LEVELS else codes - coding.offset).flatten(1).float()

    def spread(plane: Tensor | None) -> Tensor | float:
        if plane is None:
            return 1.0
        return (
            plane.float().unsqueeze(2).expand(-1, -1, values.shape[1] // plane.shape[1]).flatten(1)
        )

    factors = planes.factors
    if format == "nvfp4" and factors is not None:
        exponent, fraction = factors >> 3 & 15, factors & 7
        size = (fraction + 8 * (exponent > 0)) * (exponent.clamp_min(1).float() - 11).exp2()
        factors = size * (factors != 127)
    values = values * (spread(planes.scales) * spread(factors))
    return (
        values + spread(planes.floors) * spread(planes.floor_factors)
        if coding.has_floors
        else values
    )
