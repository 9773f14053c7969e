"""Norms and rotates the heads of queries and keys."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from numadeck.architectures.operations import Rotation
from numadeck.backends.torch.kernels.rows import OPTIONS, by_rows, moments, norm_form
from numadeck.backends.torch.layers import Normalizer

_TILE_VALUES = 2048


@dataclass(frozen=True)
class RopeForm:
    width: int
    offset: int
    has_adjacent_pairs: bool
    sign: int  # -1 turns back.


def rope_form(rotation: Rotation | None, sign: int = 1) -> RopeForm:
    rope = rotation or Rotation(0, 0)
    return RopeForm(rope.width, rope.offset, rope.adjacent_pairs, sign)


def norm_tensors(norm: Normalizer | None) -> tuple[Tensor, Tensor | None] | None:
    return (norm.weight, norm.bias) if norm else None


@triton.jit
def _normed(
    x: tl.tensor, lane: tl.tensor, mean: tl.tensor, factor: tl.tensor, gain: tl.tensor,
    bias: tl.tensor, N: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    normed = (x - mean) * factor * tl.load(gain + lane, lane < N.width, 0)
    if bias is not None:
        normed += tl.load(bias + lane, lane < N.width, 0)
    return tl.where(lane < N.width, normed, x)


@triton.jit
def read_head(
    cell: tl.tensor, lane: tl.tensor, norm: tl.tuple, angles: tl.tensor, R: tl.constexpr,
    N: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Normed, and rotated if there are angles. Several heads lie along a second axis."""
    x = tl.load(cell + lane, lane < WIDTH, 0).to(tl.float32)
    if N.width > 0:
        mean, factor = moments(x, lane, N)
        x = _normed(x, lane, mean, factor, norm[0], norm[1], N)
    if angles is not None:
        HALF: tl.constexpr = R.width // 2
        place = lane - R.offset
        turns = (place >= 0) & (place < R.width)
        if R.has_adjacent_pairs:
            pair, is_left = place // 2, place % 2 == 0
            other = tl.where(is_left, lane + 1, lane - 1)
        else:
            pair, is_left = place % HALF, place < HALF
            other = tl.where(is_left, lane + HALF, lane - HALF)
        other = tl.where(turns, other, 0)
        partner = tl.load(cell + other).to(tl.float32)
        if N.width > 0:
            partner = _normed(partner, other, mean, factor, norm[0], norm[1], N)
        sine = tl.load(angles + HALF + pair, turns, 0) * R.sign
        x = x * tl.load(angles + pair, turns, 1) + partner * tl.where(is_left, -sine, sine)
    return x


@triton.jit
def _turn(
    x: tl.tensor, stride: tl.tensor, out: tl.tensor, norm: tl.tuple, angles: tl.tensor,
    R: tl.constexpr, N: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, BH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:  # fmt: skip
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)[:, None]
    head = (tl.program_id(1) * BH + tl.arange(0, BH))[None, :]
    if angles is not None:
        angles += row * (R.width + 1)
    cell = x + row * stride + tl.minimum(head, HEADS - 1) * WIDTH
    turned = read_head(cell, lane, norm, angles, R, N, WIDTH)
    if angles is not None and R.sign > 0:
        turned *= tl.load(angles + R.width)
    tl.store(out + (row * HEADS + head) * WIDTH + lane, turned, (lane < WIDTH) & (head < HEADS))


def turn(
    x: Tensor, heads: int, norm: Normalizer | None, rope: RopeForm, angles: Tensor | None
) -> Tensor:
    """[rows, heads, width]. Queries take the rope's factor, and what is turned back does not."""
    x, out = by_rows(x), x.new_empty(len(x), heads, width := x.shape[1] // heads)
    lanes = triton.next_power_of_2(width)
    size = min(triton.next_power_of_2(heads), max(1, _TILE_VALUES // lanes))
    _turn[len(x), triton.cdiv(heads, size)](
        x, x.stride(0), out, norm_tensors(norm), angles, rope, norm_form(norm), heads, width, size,
        lanes, **OPTIONS,
    )  # fmt: skip
    return out
