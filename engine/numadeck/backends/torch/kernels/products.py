"""Matrix products straight from packed weights: for one token, for a few, and for experts."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from numadeck.backends.torch.kernels.rows import (
    OPTIONS,
    Ending,
    by_rows,
    end,
    normalize,
    precision,
    store_ended,
)
from numadeck.backends.torch.kernels.weights import (
    arguments,
    form_of,
    group_floor,
    group_scale,
    level,
    tile,
)
from numadeck.backends.torch.layers import Normalizer
from numadeck.backends.torch.matrices import Matrix, ReorderedMatrix
from numadeck.backends.torch.planes import PlanarMatrix
from numadeck.planning.torch_footprint import unpack_limit

FEW_TOKENS = 64  # Beyond these, a matrix is unpacked once for torch's own product.
_TILE_WORDS = 4096  # That one program of a single token's product has in flight.
_TILE_VALUES = 2048  # The same, where weights are first turned into floats.


class Stack(NamedTuple):
    """Which of `size` matrices each slot meets. Without `items`, they take turns."""

    size: int = 1
    items: Tensor | None = None
    fan: int = 1  # Consecutive slots that read the same input.


class Grouping(NamedTuple):
    """Slots sorted by their matrix, and where each matrix's begin."""

    order: Tensor
    starts: Tensor


ALONE = Stack()


@triton.jit
def _weight_rows(
    lanes: tl.tensor, item: tl.tensor, E: tl.constexpr, ROWS: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """A gate's rows take turns with those of `up`, which lie after all gates."""
    if E.is_gated:
        rows = (item + lanes % 2 * COUNT) * ROWS + tl.minimum(lanes // 2, ROWS - 1)
    else:
        rows = item * ROWS + tl.minimum(lanes, ROWS - 1)
    return rows.to(tl.int64)


@triton.jit
def _inputs(x: tl.tensor, gain: tl.tensor, column: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """With their squares, for the norm whose gain they have taken."""
    values = tl.load(x + column, column < F.columns, 0).to(tl.float32)
    squares = values * values
    if gain is not None:
        values *= tl.load(gain + column, column < F.columns, 0)
    return values, squares


@triton.jit
def _field_times(
    words: tl.tensor, values: tl.tensor, SHIFT: tl.constexpr, MASK: tl.constexpr,
    WORTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Times 2^-85. The low 24 bits of a word, read as a float, are that integer times 2^-149, so a
    field needs one AND, and neither a shift nor a conversion."""
    if SHIFT < 24:
        product = (words & MASK << SHIFT).to(tl.float32, bitcast=True)
        product *= values * (WORTH * 2.0 ** (64 - SHIFT))
    else:
        product = (words >> 8 & MASK << SHIFT - 8).to(tl.float32, bitcast=True)
        product *= values * (WORTH * 2.0 ** (72 - SHIFT))
    return product


@triton.jit
def _by_word(highs: tl.tensor) -> tl.tensor:
    """Each of a group's four words gets its values' bits where it has their lowest."""
    spread = highs[:, :, None] >> tl.arange(0, 4)[None, None, :]
    return tl.reshape(spread, (highs.shape[0], 4 * highs.shape[1]))


@triton.jit
def _coded_sums(
    x: tl.tensor, gain: tl.tensor, planes: tl.tuple, rows: tl.tensor, F: tl.constexpr,
    BG: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    # A tile is [rows, words of BG groups]. So a thread has the same words of several rows, and its
    # inputs with them. With groups as a third axis, each field would pass through shared memory.
    BN: tl.constexpr = rows.shape[0]
    BITS: tl.constexpr = F.bits
    HALVES: tl.constexpr = 2 if F.factors == 2 else 1
    totals, squares = tl.zeros((BN, BG), tl.float32), tl.zeros((1, BG * BITS), tl.float32)
    for first in range(0, F.groups, BG):
        word = (first * BITS + tl.arange(0, BG * BITS))[None, :]
        cell = planes.words + rows[:, None] * (F.groups * BITS) + word
        words = tl.load(cell, word < F.groups * BITS, 0)
        at = rows[:, None] * F.groups + tl.minimum(first + tl.arange(0, BG), F.groups - 1)[None, :]
        if F.highs > 0:
            fifth = _by_word(tl.load(planes.highs + at * F.highs))
        if F.highs > 1:
            sixth = _by_word(tl.load(planes.highs + at * F.highs + 1))
        for half in tl.static_range(HALVES):
            dots, sums = tl.zeros((BN, BG * BITS), tl.float32), tl.zeros_like(squares)
            for shift in tl.static_range(half * 16, (half + 1) * 32 // HALVES, BITS):
                values, own = _inputs(x, gain, word // BITS * 32 + shift + word % BITS, F)
                squares += own
                sums += values
                if len(F.levels) > 0:
                    dots += _field_times(level(words >> shift, F), values, 0, 255, 1)
                else:
                    dots += _field_times(words, values, shift, (1 << BITS) - 1, 1)
                if F.highs > 0:
                    dots += _field_times(fifth, values, shift, 1, 16)
                if F.highs > 1:
                    dots += _field_times(sixth, values, shift, 1, 32)
            total = tl.sum(tl.reshape(sums, (1, BG, BITS)), 2)
            coded = tl.sum(tl.reshape(dots, (BN, BG, BITS)), 2) * 2.0**85 - total * F.offset
            totals += coded * group_scale(planes, at, half, F)
            if planes.floors is not None:
                totals += total * group_floor(planes, at, F)
    return tl.sum(totals, 1), tl.sum(tl.sum(squares, 1), 0)


@triton.jit
def _tiled_sums(
    x: tl.tensor, gain: tl.tensor, planes: tl.tuple, table: tl.tensor, rows: tl.tensor,
    F: tl.constexpr, BK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    totals, squares = tl.zeros((rows.shape[0], BK), tl.float32), tl.zeros((BK,), tl.float32)
    for first in range(0, F.columns, BK):
        values, own = _inputs(x, gain, first + tl.arange(0, BK), F)
        squares += own
        totals += tile(planes, table, rows, first, F, BK) * values[None, :]
    return tl.sum(totals, 1), tl.sum(squares, 0)


@triton.jit
def _times_vector(
    x: tl.tensor, stride: tl.tensor, out: tl.tensor, gain: tl.tensor, items: tl.tensor,
    row_factors: tl.tensor, planes: tl.tuple, table: tl.tensor, bias: tl.tensor,
    residual: tl.tensor, F: tl.constexpr, E: tl.constexpr, EPSILON: tl.constexpr,
    ROWS: tl.constexpr, COUNT: tl.constexpr, FAN: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    slot = tl.program_id(1)
    item = slot % COUNT
    if items is not None:
        item = tl.load(items + slot).to(tl.int32)
    rows = _weight_rows(tl.program_id(0) * BN + tl.arange(0, BN), item, E, ROWS, COUNT)
    x += slot // FAN * stride
    if F.bits > 0:
        sums, squares = _coded_sums(x, gain, planes, rows, F, BK // 32)
    else:
        sums, squares = _tiled_sums(x, gain, planes, table, rows, F, BK)
    if gain is not None:  # The norm's factor can wait until after the product.
        sums *= tl.rsqrt(squares / F.columns + EPSILON)
    if row_factors is not None:
        sums *= tl.load(row_factors + rows)
    if bias is not None:
        sums += tl.load(bias + rows).to(tl.float32)
    if E.is_gated:
        first, second = tl.split(tl.reshape(sums, (BN // 2, 2)))
    else:
        first, second = sums, sums
    lanes = tl.program_id(0) * first.shape[0] + tl.arange(0, first.shape[0])
    store_ended(first, second, out, residual, slot * ROWS + lanes, lanes < ROWS, E)


@triton.jit(do_not_specialize=["count"])
def _times_rows(
    x: tl.tensor, stride: tl.tensor, out: tl.tensor, count: tl.tensor, order: tl.tensor,
    starts: tl.tensor, row_factors: tl.tensor, planes: tl.tuple, table: tl.tensor, bias: tl.tensor,
    residual: tl.tensor, F: tl.constexpr, E: tl.constexpr, ROWS: tl.constexpr, COUNT: tl.constexpr,
    FAN: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes some rows of one matrix, and all the slots that meet it."""
    item, start, stop = tl.program_id(1), 0, count
    if order is not None:
        start, stop = tl.load(starts + item).to(tl.int32), tl.load(starts + item + 1).to(tl.int32)
    rows = _weight_rows(tl.program_id(0) * BN + tl.arange(0, BN), item, E, ROWS, COUNT)
    for begin in range(start, stop, BM):
        place = begin + tl.arange(0, BM)
        slots = tl.minimum(place, stop - 1).to(tl.int64)
        if order is not None:
            slots = tl.load(order + slots)
        sums = tl.zeros((BM, BN), tl.float32)
        for first in range(0, F.columns, BK):
            column = (first + tl.arange(0, BK))[None, :]
            values = tl.load(x + (slots // FAN * stride)[:, None] + column, column < F.columns, 0)
            weights = tile(planes, table, rows, first, F, BK).to(values.dtype)
            sums = tl.dot(values, tl.trans(weights), sums, input_precision=PRECISION)
        if row_factors is not None:
            sums *= tl.load(row_factors + rows)[None, :]
        if bias is not None:
            sums += tl.load(bias + rows).to(tl.float32)[None, :]
        if E.is_gated:
            gate, up = tl.split(tl.reshape(sums, (BM, BN // 2, 2)))
        else:
            gate, up = sums, sums
        lanes = (tl.program_id(0) * gate.shape[1] + tl.arange(0, gate.shape[1]))[None, :]
        is_real = (place < stop)[:, None] & (lanes < ROWS)
        store_ended(gate, up, out, residual, slots[:, None] * ROWS + lanes, is_real, E)


@triton.jit(do_not_specialize=["start", "count"])
def _unpack(
    out: tl.tensor, start: tl.tensor, count: tl.tensor, picked: tl.tensor, row_factors: tl.tensor,
    planes: tl.tuple, table: tl.tensor, F: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    place, first = tl.program_id(0) * BN + tl.arange(0, BN), tl.program_id(1) * BK
    rows = start + tl.minimum(place, count - 1).to(tl.int64)
    if picked is not None:
        rows = tl.load(picked + rows)
    values = tile(planes, table, rows, first, F, BK)
    if row_factors is not None:
        values *= tl.load(row_factors + rows)[:, None]
    column = (first + tl.arange(0, BK))[None, :]
    is_real = (place < count)[:, None] & (column < F.columns)
    tl.store(out + place[:, None].to(tl.int64) * F.columns + column, values, is_real)


@triton.jit(do_not_specialize=["stride"])
def _reorder(
    x: tl.tensor, stride: tl.tensor, out: tl.tensor, orders: tl.tensor, items: tl.tensor,
    FAN: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    slot, lane = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    if items is not None:
        orders += tl.load(items + slot).to(tl.int64) * WIDTH
    source = tl.load(orders + lane, lane < WIDTH, 0)
    tl.store(out + slot * WIDTH + lane, tl.load(x + slot // FAN * stride + source), lane < WIDTH)


def reordered(x: Tensor, orders: Tensor, stack: Stack = ALONE) -> Tensor:
    """Each slot's inputs, in the order of its act-order matrix's columns."""
    x, out = by_rows(x), x.new_empty(len(x) * stack.fan, width := x.shape[1])
    _reorder[len(out), triton.cdiv(width, _TILE_VALUES)](
        x, x.stride(0), out, orders, stack.items, stack.fan, width, _TILE_VALUES, **OPTIONS
    )
    return out


def multiply(
    x: Tensor,
    matrix: Matrix,
    ending: Ending,
    norm: Normalizer | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The ending of norm(x) times the transposed matrix, in `dtype` or that of `x`."""
    if isinstance(matrix, ReorderedMatrix):
        x = reordered(normalize(x, norm) if norm else x, matrix.order)
        return multiply(x, matrix.stored, ending, None, dtype)
    if isinstance(matrix, PlanarMatrix) and len(x) == 1:
        return multiply_each(x, matrix, ending, ALONE, norm, dtype)
    x = normalize(x, norm) if norm else x
    if not isinstance(matrix, PlanarMatrix):
        return end(matrix.multiply(x), ending)
    if matrix.format == "fp32" and dtype == torch.float32:
        x = x.float()
    if len(x) <= FEW_TOKENS:
        return multiply_together(x, matrix, ending, ALONE, None, dtype)
    rows = len(matrix.planes.words)
    sums, step = (
        x.new_empty(len(x), rows),
        max(16, unpack_limit("cuda") // matrix.columns // 16 * 16),
    )
    for start in range(0, rows, step):
        own = slice(start, min(start + step, rows))
        torch.mm(x, unpack(matrix, own, x.dtype).t(), out=sums[:, own])
    return end(sums, ending)


def multiply_each(
    x: Tensor,
    matrix: PlanarMatrix,
    ending: Ending,
    stack: Stack,
    norm: Normalizer | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Each slot reads its matrix for itself."""
    if norm and not norm.is_plain_rms(x.shape[1]):
        x, norm = normalize(x, norm), None
    x, (out, lanes) = by_rows(x), _output(x, matrix, ending, stack, dtype)
    form = form_of(matrix.format, matrix.columns)
    if form.bits:
        groups = _even_share(form.groups, most=512 // form.bits, least=8)
        size = _TILE_WORDS // (2 if form.highs or form.levels or (norm and form.factors) else 1)
        rows, columns = max(2, size // (groups * form.bits)), 32 * groups
    else:
        columns = _even_share(matrix.columns, 1024, 32) if form.name == "plain" else 256
        rows = _TILE_VALUES // columns
    _times_vector[triton.cdiv(lanes, rows), len(out)](
        x, x.stride(0), out, norm.weight if norm else None, stack.items, matrix.row_factors,
        **arguments(matrix), **ending.arguments(), EPSILON=norm.epsilon if norm else 0.0,
        ROWS=out.shape[1], COUNT=stack.size, FAN=stack.fan, BN=rows, BK=columns,
        num_warps=4, num_stages=1, **OPTIONS,
    )  # fmt: skip
    return out


def multiply_together(
    x: Tensor,
    matrix: PlanarMatrix,
    ending: Ending,
    stack: Stack,
    grouping: Grouping | None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """On the tensor cores. Slots that meet the same matrix share its unpacking."""
    x, (out, lanes) = by_rows(x), _output(x, matrix, ending, stack, dtype)
    is_narrow = x.dtype == torch.float32 or not form_of(matrix.format, matrix.columns).bits
    slots = 16 if len(out) <= 16 * stack.size else 32 if is_narrow else 64
    rows, columns = (32, 64) if is_narrow else (32, 128) if slots == 16 else (64, 64)
    _times_rows[triton.cdiv(lanes, rows), stack.size](
        x, x.stride(0), out, len(out), *(grouping or (None, None)), matrix.row_factors,
        **arguments(matrix), **ending.arguments(), ROWS=out.shape[1], COUNT=stack.size,
        FAN=stack.fan, BM=slots, BN=rows, BK=columns, PRECISION=precision(x.dtype),
        num_warps=4, num_stages=2, maxnreg=255, **OPTIONS,
    )  # fmt: skip
    return out


def unpack(matrix: PlanarMatrix, rows: slice | Tensor, dtype: torch.dtype) -> Tensor:
    """A range of rows, or those with the given indices."""
    picked = rows if isinstance(rows, Tensor) else None
    start, stop = (0, len(rows)) if isinstance(rows, Tensor) else (rows.start, rows.stop)
    out = matrix.planes.words.new_empty(stop - start, matrix.columns, dtype=dtype)
    size = _TILE_VALUES // 256
    _unpack[triton.cdiv(len(out), size), triton.cdiv(matrix.columns, 256)](
        out,
        start,
        len(out),
        picked,
        matrix.row_factors,
        **arguments(matrix),
        BN=size,
        BK=256,
        **OPTIONS,
    )
    return out


def _output(
    x: Tensor, matrix: PlanarMatrix, ending: Ending, stack: Stack, dtype: torch.dtype | None
) -> tuple[Tensor, int]:
    """With the rows of weights that a slot meets."""
    lanes = len(matrix.planes.words) // stack.size
    return x.new_empty(len(x) * stack.fan, lanes // (1 + ending.is_gated), dtype=dtype), lanes


def _even_share(count: int, most: int, least: int) -> int:
    """The largest power of two whose multiples waste at most a quarter on `count`."""
    size = most
    while size > least and 3 * triton.cdiv(count, size) * size > 4 * count:
        size //= 2
    return size
