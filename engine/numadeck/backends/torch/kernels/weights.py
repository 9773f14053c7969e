"""Device functions that turn any `PlanarMatrix` into values."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import triton
import triton.language as tl

from numadeck.backends.torch.planes import CODINGS, PlanarMatrix
from numadeck.backends.torch.unpacking import LEVELS
from numadeck.formats import FORMATS, Format


@dataclass(frozen=True)
class Form:
    """What a kernel is compiled for."""

    name: str
    columns: int
    groups: int
    block_groups: int
    block_bytes: int
    bits: int  # 0 where `words` has floats or whole blocks.
    offset: int
    highs: int
    factors: int
    # The sixteen levels, as bytes of four words. `offset` makes them unsigned.
    levels: tuple[int, ...]


@cache
def form_of(format: Format, columns: int) -> Form:
    info, coding = FORMATS[format], CODINGS.get(format)
    size = max(1, info.block_values // 32)
    groups = -(-columns // (32 * size)) * size
    name = "plain" if info.is_plain else format
    if coding is None:
        return Form(name, columns, groups, size, info.block_bytes, 0, 0, 0, 0, ())
    table = bytes(level + 128 for level in LEVELS.get(format, ()))
    levels = (
        int.from_bytes(table[at : at + 4], "little", signed=True) for at in range(0, len(table), 4)
    )
    offset = 128 if table else coding.offset
    return Form(
        name,
        columns,
        groups,
        size,
        0,
        coding.bits,
        offset,
        coding.highs,
        coding.factors,
        tuple(levels),
    )


def arguments(matrix: PlanarMatrix) -> dict[str, Any]:
    table = matrix.table if FORMATS[matrix.format].has_codebook else None
    form = form_of(matrix.format, matrix.columns)
    return {"planes": matrix.planes, "table": table, "F": form}


@triton.jit
def level(code: tl.tensor, F: tl.constexpr) -> tl.tensor:
    low = tl.where((code & 4) != 0, F.levels[1], F.levels[0])
    high = tl.where((code & 4) != 0, F.levels[3], F.levels[2])
    return tl.where((code & 8) != 0, high, low) >> (code & 3) * 8 & 255


@triton.jit
def group_scale(planes: tl.tuple, at: tl.tensor, half: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """`at` counts the groups of all rows."""
    scale = 1.0
    if F.name != "nvfp4":
        scale = tl.load(planes.scales + at // F.block_groups).to(tl.float32)
    if F.factors > 0:
        factor = tl.load(planes.factors + at * F.factors + half).to(tl.int32)
        if F.name == "nvfp4":  # Its seven bits go to the same places of an fp32.
            size = ((factor & 127) << 20).to(tl.float32, bitcast=True) * 2.0**119
            scale = tl.where(factor == 127, 0.0, size)
        else:
            scale *= factor.to(tl.float32)
    return scale


@triton.jit
def group_floor(planes: tl.tuple, at: tl.tensor, F: tl.constexpr) -> tl.tensor:
    floor = tl.load(planes.floors + at // F.block_groups).to(tl.float32)
    if F.factors > 0:
        floor *= tl.load(planes.floor_factors + at).to(tl.float32)
    return floor


@triton.jit
def tile(
    planes: tl.tuple, table: tl.tensor, rows: tl.tensor, first: tl.tensor, F: tl.constexpr,
    BK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """fp32 [rows, BK columns from `first`]. Past the last column they are finite, but arbitrary."""
    if F.bits > 0:
        values = _coded(planes, rows, first // 32, F, BK // 32)
    else:
        column = (first + tl.arange(0, BK))[None, :]
        if F.name == "plain":
            cell = planes.words + rows[:, None] * F.columns + column
            values = tl.load(cell, column < F.columns, 0).to(tl.float32)
        else:
            blocks: tl.constexpr = F.groups // 8
            block = rows[:, None] * blocks + tl.minimum(first // 256, blocks - 1)
            values = _narrow(planes.words + block * F.block_bytes, table, column % 256, F)
    return values


@triton.jit
def _coded(
    planes: tl.tuple, rows: tl.tensor, first: tl.tensor, F: tl.constexpr, BG: tl.constexpr
) -> tl.tensor:
    group = tl.minimum(first + tl.arange(0, BG), F.groups - 1)
    at = (rows[:, None] * F.groups + group[None, :])[:, :, None, None]
    field = tl.arange(0, 32 // F.bits)[None, None, :, None]
    word = tl.arange(0, F.bits)[None, None, None, :]
    codes = tl.load(planes.words + at * F.bits + word) >> field * F.bits & (1 << F.bits) - 1
    for plane in tl.static_range(tl.constexpr(F.highs)):
        high = tl.load(planes.highs + at * F.highs + plane)
        codes |= (high >> field * 4 + word & 1) << 4 + plane
    if len(F.levels) > 0:
        codes = level(codes, F)
    scale = group_scale(planes, at, 0, F)
    if F.factors == 2:
        scale = tl.where(field < 4, scale, group_scale(planes, at, 1, F))
    values = (codes - F.offset).to(tl.float32) * scale
    if planes.floors is not None:
        values += group_floor(planes, at, F)
    return tl.reshape(values, (rows.shape[0], BG * 32))


@triton.jit
def _byte(cell: tl.tensor) -> tl.tensor:
    return tl.load(cell).to(tl.int32)


@triton.jit
def _short(cell: tl.tensor) -> tl.tensor:
    return _byte(cell) | _byte(cell + 1) << 8


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _field(cell: tl.tensor, n: tl.tensor, BITS: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """Field n, as `unpacking.bit_fields` counts them."""
    octet = _byte(cell + n // (RUN * 8 // BITS) * RUN + n % RUN)
    return octet >> n // RUN % (8 // BITS) * BITS & (1 << BITS) - 1


@triton.jit
def _sign(sevens: tl.tensor, v: tl.tensor) -> tl.tensor:
    """The eighth sign makes the count of negative ones even."""
    folded = sevens ^ sevens >> 4
    folded ^= folded >> 2
    return 1 - 2 * ((sevens | ((folded ^ folded >> 1) & 1) << 7) >> v % 8 & 1)


@triton.jit
def _signed_scale(cell: tl.tensor, v: tl.tensor) -> tl.tensor:
    """From a word with four runs of seven signs, and then four bits."""
    word = _short(cell) | _short(cell + 2) << 16
    return _sign(word >> v // 8 % 4 * 7 & 127, v) * (0.5 + (word >> 28 & 15))


@triton.jit
def _narrow(block: tl.tensor, table: tl.tensor, v: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Value v of blocks of 256, in the formats of 3 bits and fewer."""
    group, sixteen, eight = v // 32, v // 16, v // 8
    if F.name == "q3_k":
        code = _field(block + 32, v, 2, 32) | _field(block, v, 1, 32) << 2
        factor = _field(block + 96, sixteen, 4, 8) | _field(block + 104, sixteen, 2, 4) << 4
        value = (code - 4) * (factor - 32) * _half(_short(block + 108))
    elif F.name == "q2_k":
        both = _byte(block + sixteen)
        value = _field(block + 16, v, 2, 32) * (both & 15) * _half(_short(block + 80))
        value -= (both >> 4) * _half(_short(block + 82))
    elif F.name == "iq1_m":
        more = _field(block + 32, eight, 4, 1)
        code = 8 * _byte(table + (_byte(block + eight) | (more & 7) << 8) * 8 + v % 8)
        factor = 2 * (_short(block + 48 + v // 64 * 2) >> sixteen % 4 * 3 & 7) + 1
        bits = _byte(block + 49) >> 4 | _byte(block + 51) & 240
        bits |= (_byte(block + 53) >> 4 | _byte(block + 55) & 240) << 8
        value = (code + 1 - 2 * (more >> 3)) * factor * (_half(bits) / 8)
    else:
        if F.name == "iq3_s":
            entry = _byte(block + 2 + v // 4) | _field(block + 66, v // 4, 1, 1) << 8
            size = _byte(table + entry * 4 + v % 4) * (1 + 2 * _field(block + 106, group, 4, 1))
            size *= 1 - 2 * _field(block + 74, v, 1, 1)
        elif F.name == "iq3_xxs":
            size = _byte(table + _byte(block + 2 + v // 4) * 4 + v % 4) * 0.5
            size *= _signed_scale(block + 66 + 4 * group, v)
        elif F.name == "iq2_s":
            entry = _byte(block + 2 + eight) | _field(block + 66, eight, 2, 1) << 8
            size = _byte(table + entry * 8 + v % 8) * (0.5 + _field(block + 74, sixteen, 4, 1))
            size *= 0.25 - 0.5 * _field(block + 34, v, 1, 1)
        elif F.name == "iq2_xs":
            both = _short(block + 2 + 2 * eight)
            size = _byte(table + (both & 511) * 8 + v % 8) * _sign(both >> 9, v) * 0.25
            size *= 0.5 + _field(block + 66, sixteen, 4, 1)
        elif F.name == "iq2_xxs":
            size = _byte(table + _byte(block + 2 + 8 * group + eight % 4) * 8 + v % 8) * 0.25
            size *= _signed_scale(block + 6 + 8 * group, v)
        else:
            tl.static_assert(F.name == "iq1_s")
            more = _short(block + 34 + 2 * group)
            entry = _byte(block + 2 + eight) | (more >> eight % 4 * 3 & 7) << 8
            code = 8 * _byte(table + entry * 8 + v % 8) + 1 - 2 * (more >> 15)
            size = code * (2 * (more >> 12 & 7) + 1) * 0.125
        value = size * _half(_short(block))
    return value
