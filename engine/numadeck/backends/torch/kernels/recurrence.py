"""Convolutions, the delta rule and Mamba-2, with every slot read on the device."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from numadeck.architectures import recurrent as spec
from numadeck.backends.torch.kernels.rows import OPTIONS, activate
from numadeck.backends.torch.kernels.spans import (
    END_ROW,
    FIRST_ROW,
    POSITION,
    READ_SLOT,
    WRITE_SLOT,
    about,
)
from numadeck.backends.torch.recurrence import Recur, Window

_CHANNELS = 256
_STATE_VALUES = 4096  # That one program keeps in its registers.


@dataclass(frozen=True)
class _Form:
    heads: int
    key_heads: int
    key_width: int
    value_width: int
    steps: int  # For each head: one, or one for each key channel.
    floor: float
    least_step: float
    most_step: float
    is_tiled: bool


@triton.jit
def _earlier(
    x: tl.tensor, stride: tl.tensor, kept: tl.tensor, row: tl.tensor, first: tl.tensor,
    past: tl.tensor, channel: tl.tensor, DEPTH: tl.constexpr, CHANNELS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The inputs of a row, which may lie before its span's `first`."""
    is_real, place = channel < CHANNELS, row - first + tl.zeros_like(channel)
    own = tl.load(x + row * stride + channel, is_real & (place >= 0), 0).to(tl.float32)
    cell = kept + (place + DEPTH) * CHANNELS + channel
    return own + tl.load(cell, is_real & (place < 0) & (place >= -past), 0)


@triton.jit(do_not_specialize=["stride"])
def _convolve(
    x: tl.tensor, stride: tl.tensor, out: tl.tensor, taps: tl.tensor, bias: tl.tensor,
    slots: tl.tensor, rows: tl.tensor, CHANNELS: tl.constexpr, TAPS: tl.constexpr,
    DILATION: tl.constexpr, ACTIVATION: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    DEPTH: tl.constexpr = (TAPS - 1) * DILATION
    row, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    first, is_real = about(rows, row, FIRST_ROW), channel < CHANNELS
    past = about(rows, first, POSITION)
    kept = slots + about(rows, row, READ_SLOT).to(tl.int64) * (DEPTH * CHANNELS)
    sums = tl.zeros((LANES,), tl.float32)
    for tap in tl.static_range(TAPS):
        at = row - DEPTH + tap * DILATION
        own = _earlier(x, stride, kept, at, first, past, channel, DEPTH, CHANNELS)
        sums += own * tl.load(taps + tap * CHANNELS + channel, is_real, 0)
    if bias is not None:
        sums += tl.load(bias + channel, is_real, 0)
    tl.store(out + row * CHANNELS + channel, activate(sums, ACTIVATION), is_real)
    if row == about(rows, row, END_ROW) - 1:
        target = slots + about(rows, row, WRITE_SLOT).to(tl.int64) * (DEPTH * CHANNELS)
        for age in range(DEPTH):
            last = _earlier(x, stride, kept, row - age, first, past, channel, DEPTH, CHANNELS)
            tl.store(target + (DEPTH - 1 - age) * CHANNELS + channel, last, is_real)


@triton.jit(do_not_specialize=["step_stride", "strength_stride"])
def _recur(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, steps: tl.tensor,
    step_stride: tl.tensor, strengths: tl.tensor, strength_stride: tl.tensor, out: tl.tensor,
    rates: tl.tensor, step_bias: tl.tensor, skips: tl.tensor, slots: tl.tensor, rows: tl.tensor,
    R: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
) -> None:  # fmt: skip
    """The program of a span's first row takes all its tokens, for some values of one head."""
    first, head = tl.program_id(0), tl.program_id(1)
    if first != about(rows, first, FIRST_ROW):
        return
    lane, column = tl.arange(0, BK), tl.program_id(2) * BV + tl.arange(0, BV)
    is_key, is_value = lane < R.key_width, column < R.value_width
    key_head = head % R.key_heads if R.is_tiled else head // (R.heads // R.key_heads)
    SIZE: tl.constexpr = R.heads * R.key_width * R.value_width
    slots += (head * R.key_width + lane[:, None]) * R.value_width + column[None, :]
    is_kept = is_key[:, None] & is_value[None, :]
    has_past = about(rows, first, POSITION) + tl.zeros_like(column)[None, :] > 0
    state = tl.load(
        slots + about(rows, first, READ_SLOT).to(tl.int64) * SIZE, is_kept & has_past, 0
    )
    rate, step_at = tl.load(rates + head), head * R.steps + lane % R.steps
    shift = tl.load(step_bias + step_at)
    for at in range(first, about(rows, first, END_ROW)):
        row = tl.cast(at, tl.int64)
        key_at = (row * R.key_heads + key_head) * R.key_width + lane
        value_at = (row * R.heads + head) * R.value_width + column
        query, key = tl.load(queries + key_at, is_key, 0), tl.load(keys + key_at, is_key, 0)
        value = tl.load(values + value_at, is_value, 0)
        raw = tl.load(steps + row * step_stride + step_at).to(tl.float32) + shift
        step = tl.minimum(tl.maximum(activate(raw, "softplus"), R.least_step), R.most_step)
        decay = R.floor * activate(-rate * raw, "sigmoid") if R.floor != 0 else rate * step
        state *= tl.exp(decay)[:, None]
        if strengths is not None:
            query *= tl.rsqrt((tl.sum(query * query, 0) + 1e-6) * R.key_width)
            key *= tl.rsqrt(tl.sum(key * key, 0) + 1e-6)
            strength = tl.load(strengths + row * strength_stride + head).to(tl.float32)
            change = activate(strength, "sigmoid") * (value - tl.sum(state * key[:, None], 0))
            state += key[:, None] * change[None, :]
        else:
            state += (key * step)[:, None] * value[None, :]
        result = tl.sum(state * query[:, None], 0)
        if skips is not None:
            result += tl.load(skips + head) * value
        tl.store(out + value_at, result, is_value)
    tl.store(slots + about(rows, first, WRITE_SLOT).to(tl.int64) * SIZE, state, is_kept)


def convolve(x: Tensor, window: Window, rows: Tensor) -> Tensor:
    """In fp32."""
    out, (taps, channels) = x.new_empty(x.shape, dtype=torch.float32), window.taps.shape
    _convolve[len(x), triton.cdiv(channels, _CHANNELS)](
        x, x.stride(0), out, window.taps, window.bias, window.slots.all, rows,
        channels, taps, window.dilation, window.activation, _CHANNELS, **OPTIONS,
    )  # fmt: skip
    return out


def recur(
    op: spec.Recur,
    layer: Recur,
    convolved: list[Tensor],
    steps: Tensor,
    strengths: Tensor | None,
    rows: Tensor,
) -> Tensor:
    """In fp32, before the norm and the gate."""
    out, keys = torch.empty_like(convolved[2]), triton.next_power_of_2(op.key_width)
    lanes = min(triton.next_power_of_2(op.value_width), _STATE_VALUES // keys)
    form = _Form(
        op.heads, op.key_heads, op.key_width, op.value_width, steps.shape[1] // op.heads,
        op.floor or 0.0, op.step_range[0], min(op.step_range[1], 1e30), op.is_tiled,
    )  # fmt: skip
    _recur[len(out), op.heads, triton.cdiv(op.value_width, lanes)](
        *convolved, steps, steps.stride(0),
        strengths, 0 if strengths is None else strengths.stride(0),
        out, layer.rate, layer.step_bias, layer.skip, layer.states.all, rows,
        form, keys, lanes, num_stages=1, **OPTIONS,
    )  # fmt: skip
    return out
