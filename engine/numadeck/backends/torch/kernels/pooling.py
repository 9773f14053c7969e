"""Averages of runs of positions, with the run under way read from its slot on the device."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from numadeck.architectures import recurrent as spec
from numadeck.backends.torch import recurrence
from numadeck.backends.torch.kernels.rows import OPTIONS, by_rows, sigmoid
from numadeck.backends.torch.kernels.spans import (
    END_ROW,
    FIRST_ROW,
    POSITION,
    READ_SLOT,
    WRITE_SLOT,
    about,
)

_NOTHING = tl.constexpr(recurrence.NOTHING)
_TILE_VALUES = 2048


@dataclass(frozen=True)
class _Form:
    width: int
    overlaps: bool
    source_width: int
    kept_width: int  # A slot has so many averages, and then the logarithms of their weights.


@triton.jit
def _pool(
    inputs: tl.tuple, start: tl.tensor, first: tl.tensor, last: tl.tensor, column: tl.tensor,
    kept: tl.tensor, has_past: tl.tensor, P: tl.constexpr, SIZE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The run from row `start`: its rows from `first` to `last`, and what is kept of it."""
    x, stride, gate, gate_stride, bias = inputs
    place = tl.arange(0, SIZE)[:, None]
    row, column = start + place, column[None, :]
    is_given = (row >= first) & (row <= last)
    values = tl.load(x + row * stride + column, is_given, 0).to(tl.float32)
    logits = tl.zeros_like(values)
    if gate is not None:
        logits += tl.load(gate + row * gate_stride + column, is_given, 0).to(tl.float32)
    if bias is not None:
        logits += tl.load(bias + place * P.source_width + column)
    logits = tl.where(is_given, logits, _NOTHING)
    # A run that has a past began before the span, so the past can take the place of its first row.
    is_past = place == tl.where(has_past, 0, -1)
    cell = kept[None, :] + 0 * place
    values = tl.where(is_past, tl.load(cell, is_past, 0), values)
    logits = tl.where(is_past, tl.load(cell + P.kept_width, is_past, 0), logits)
    top = tl.max(logits, 0)
    odds = tl.exp(logits - top[None, :])
    total = tl.sum(odds, 0)
    return tl.sum(values * odds, 0) / total, top + tl.log(total)


@triton.jit
def _leave(
    cell: tl.tensor, mean: tl.tensor, weight: tl.tensor, is_empty: tl.tensor, is_real: tl.tensor,
    P: tl.constexpr,
) -> None:  # fmt: skip
    tl.store(cell, tl.where(is_empty, 0.0, mean), is_real)
    tl.store(cell + P.kept_width, tl.where(is_empty, _NOTHING, weight), is_real)


@triton.jit(do_not_specialize=["stride", "gate_stride"])
def _average(
    x: tl.tensor, stride: tl.tensor, gate: tl.tensor, gate_stride: tl.tensor, bias: tl.tensor,
    out: tl.tensor, slots: tl.tensor, rows: tl.tensor, P: tl.constexpr, SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Only a row that ends a run or a span has work to do."""
    row, lane = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    is_real, channel = lane < P.width, tl.minimum(lane, P.width - 1)
    position, first = about(rows, row, POSITION), about(rows, row, FIRST_ROW)
    ends_run, ends_span = (position + 1) % SIZE == 0, row == about(rows, row, END_ROW) - 1
    result = tl.zeros((LANES,), tl.float32)
    if ends_run | ends_span:
        start, inputs = row - position % SIZE, (x, stride, gate, gate_stride, bias)
        kept = slots + about(rows, row, READ_SLOT).to(tl.int64) * (2 * P.kept_width) + channel
        left = slots + about(rows, row, WRITE_SLOT).to(tl.int64) * (2 * P.kept_width) + channel
        is_left = lane < tl.where(ends_span, P.width, 0)
        mean, weight = _pool(inputs, start, first, row, channel, kept, start < first, P, SIZE)
        _leave(left, mean, weight, ends_run, is_left, P)
        result = mean
        if P.overlaps:
            own, own_weight = _pool(
                inputs, start, first, row, P.width + channel, kept + P.width, start < first, P, SIZE
            )
            _leave(left + P.width, own, own_weight, ends_run, is_left, P)
            # The run before this one was either complete or under way when the span began.
            cell = kept + tl.where(start <= first, 2 * P.width, 0)
            has_past = (start - SIZE < first) & (position >= SIZE)
            before, before_weight = _pool(
                inputs, start - SIZE, first, row, channel, cell, has_past, P, SIZE
            )
            tl.store(left + 2 * P.width, tl.where(ends_run, mean, before), is_left)
            weight = tl.where(ends_run, weight, before_weight)
            tl.store(left + 2 * P.width + P.kept_width, weight, is_left)
            result = own + (before - own) * sigmoid(before_weight - own_weight)
    tl.store(out + row * P.width + lane, result, is_real)


def average(
    op: spec.Average, layer: recurrence.Average, x: Tensor, gate: Tensor | None, rows: Tensor
) -> Tensor:
    """Rows that end no run hold nothing of use."""
    x, gate = by_rows(x), None if gate is None else by_rows(gate)
    out, slots = x.new_empty(len(x), op.width), layer.slots.all
    lanes = min(128, _TILE_VALUES // op.size)
    form = _Form(op.width, op.overlaps, x.shape[1], slots.shape[2])
    _average[len(x), triton.cdiv(op.width, lanes)](
        x, x.stride(0), gate, 0 if gate is None else gate.stride(0), layer.bias, out, slots, rows,
        form, op.size, lanes, **OPTIONS,
    )  # fmt: skip
    return out
