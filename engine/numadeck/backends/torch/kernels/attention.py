"""Attention over pages, with every length read on the device."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from numadeck.architectures.operations import Alibi, Attend
from numadeck.backends.torch.attention import Attention
from numadeck.backends.torch.heads import PrepareHeads
from numadeck.backends.torch.kernels.entries import entries_of, keep, recall
from numadeck.backends.torch.kernels.heads import norm_tensors, read_head, rope_form
from numadeck.backends.torch.kernels.rows import OPTIONS, norm_form, precision
from numadeck.backends.torch.kernels.spans import END_ROW, PAGE, POSITION, SPAN, about
from numadeck.backends.torch.kernels.splits import UNSEEN, Splits, split_count
from numadeck.backends.torch.span_tables import MOST_REPLAYED


@dataclass(frozen=True)
class _Form:
    heads: int
    kv_heads: int
    key_width: int
    value_width: int
    scale: float
    window: int
    is_causal: bool
    alibi_scale: float
    rounds_alibi: bool
    slots: int  # Of one KV head, in its pool.
    pages: int  # Of one sequence.


class Reading(NamedTuple):
    """A step's tables, for one layer."""

    rows: Tensor
    pages: Tensor
    tiles: Tensor
    angles: Tensor | None


@triton.jit
def _prepare(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, query_stride: tl.tensor,
    key_stride: tl.tensor, value_stride: tl.tensor, out: tl.tensor, keys: tl.tuple,
    values: tl.tuple, rows: tl.tensor, pages: tl.tensor, angles: tl.tensor, query_norm: tl.tuple,
    key_norm: tl.tuple, value_norm: tl.tuple, A: tl.constexpr, R: tl.constexpr, QN: tl.constexpr,
    KN: tl.constexpr, VN: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each query head, key head and value head of a row."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    lane = tl.arange(0, LANES)
    if angles is not None:
        angles += row * (R.width + 1)
    if head < A.heads:
        cell = query + row * query_stride + head * A.key_width
        x = read_head(cell, lane, query_norm, angles, R, QN, A.key_width)
        if angles is not None:
            x *= tl.load(angles + R.width)
        tl.store(out + (row * A.heads + head) * A.key_width + lane, x, lane < A.key_width)
    elif key is not None:
        kv, position = (head - A.heads) % A.kv_heads, about(rows, row, POSITION)
        page = tl.load(pages + about(rows, row, SPAN) * A.pages + position // PAGE)
        entry = kv.to(tl.int64) * A.slots + page * PAGE + position % PAGE
        if head < A.heads + A.kv_heads:
            own = key + row * key_stride + kv * A.key_width
            kept = read_head(own, lane, key_norm, angles, R, KN, A.key_width)
            keep(kept, keys, entry, A.key_width)
        elif value is not None:
            own = value + row * value_stride + kv * A.value_width
            kept = read_head(own, lane, value_norm, None, R, VN, A.value_width)
            keep(kept, values, entry, A.value_width)


@triton.jit
def _to_bf16(x: tl.tensor) -> tl.tensor:
    """Rounded to the nearest, and still an fp32."""
    bits = x.to(tl.int32, bitcast=True)
    return (bits + 0x7FFF + (bits >> 16 & 1) & -65536).to(tl.float32, bitcast=True)


@triton.jit
def _alibi(slope: tl.tensor, query: tl.tensor, key: tl.tensor, A: tl.constexpr) -> tl.tensor:
    if A.rounds_alibi:
        shift = _to_bf16(slope * _to_bf16(key.to(tl.float32)))
        shift -= _to_bf16(slope * _to_bf16(query.to(tl.float32)))
    else:
        shift = slope * (key - query)
    return shift * A.alibi_scale


@triton.jit
def _attend(
    queries: tl.tensor, keys: tl.tuple, values: tl.tuple, rows: tl.tensor, pages: tl.tensor,
    tiles: tl.tensor, slopes: tl.tensor, sinks: tl.tensor, out: tl.tensor, log_sums: tl.tensor,
    A: tl.constexpr, STORED: tl.constexpr, BT: tl.constexpr, BH: tl.constexpr, BK: tl.constexpr,
    BV: tl.constexpr, TILE: tl.constexpr, SPLITS: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """BT rows of one span, BH heads that share their keys, BV values, and every SPLITS-th tile."""
    GROUP: tl.constexpr = A.heads // A.kv_heads
    BLOCKS: tl.constexpr = (GROUP + BH - 1) // BH
    start, kv, split = tl.program_id(0), tl.program_id(1) // BLOCKS, tl.program_id(2) % SPLITS
    if BT > 1:
        start = tl.load(tiles + start)
    lane, end_row = tl.arange(0, BT * BH), about(rows, start, END_ROW)
    row, member = start + lane // BH, tl.program_id(1) % BLOCKS * BH + lane % BH
    is_real = (row < end_row) & (member < GROUP)
    row, head = tl.minimum(row, end_row - 1), kv * GROUP + tl.minimum(member, GROUP - 1)
    place = row.to(tl.int64) * A.heads + head
    origin = about(rows, start, POSITION) - start
    position = (origin + row)[:, None]
    first, stop = 0, origin + (tl.minimum(start + BT, end_row) if A.is_causal else end_row)
    if A.window > 0:
        first = tl.maximum(origin + start + 1 - A.window, 0)
    pages += about(rows, start, SPAN) * A.pages

    width, column = tl.arange(0, BK), tl.program_id(2) // SPLITS * BV + tl.arange(0, BV)
    queries += place[:, None] * A.key_width + width[None, :]
    query = tl.load(queries, (width < A.key_width)[None, :], 0)
    top, total = tl.full((BT * BH,), UNSEEN, tl.float32), tl.zeros((BT * BH,), tl.float32)
    if sinks is not None:
        top = tl.where(split == 0, tl.load(sinks + head), top)
        total += (split == 0).to(tl.float32)
    mixed = tl.zeros((BT * BH, BV), tl.float32)
    for begin in range((first // TILE + split) * TILE, stop, SPLITS * TILE):
        at = begin + tl.arange(0, TILE)
        is_kept = (at >= first) & (at < stop)
        slot = tl.load(pages + begin // PAGE) * PAGE + at % PAGE
        entry = kv.to(tl.int64) * A.slots + slot
        own = recall(keys, entry, is_kept, width, A.key_width).to(query.dtype)
        scores = tl.dot(query, tl.trans(own), input_precision=PRECISION)
        if A.key_width > BK:
            for done in range(BK, A.key_width, BK):
                more = tl.load(queries + done, (done + width < A.key_width)[None, :], 0)
                rest = recall(keys, entry, is_kept, done + width, A.key_width).to(query.dtype)
                scores = tl.dot(more, tl.trans(rest), scores, input_precision=PRECISION)
        scores *= A.scale
        if slopes is not None:
            scores += _alibi(tl.load(slopes + head)[:, None], position, at[None, :], A)
        age = position - at[None, :]
        is_seen = is_kept[None, :] & (age >= 0 if A.is_causal else age == age)
        if A.window > 0:
            is_seen &= tl.abs(age) < A.window
        scores = tl.where(is_seen, scores, UNSEEN)
        higher = tl.maximum(top, tl.max(scores, 1))
        odds, fade = tl.where(is_seen, tl.exp(scores - higher[:, None]), 0.0), tl.exp(top - higher)
        cached = recall(values, entry, is_kept, column, STORED).to(query.dtype)
        mixed = tl.dot(
            odds.to(query.dtype), cached, mixed * fade[:, None], input_precision=PRECISION
        )
        top, total = higher, total * fade + tl.sum(odds, 1)
    total = tl.where(total == 0, 1.0, total)
    place = place * SPLITS + split
    is_stored = is_real[:, None] & (column < A.value_width)[None, :]
    tl.store(
        out + place[:, None] * A.value_width + column[None, :], mixed / total[:, None], is_stored
    )
    if SPLITS > 1:
        tl.store(log_sums + place, top + tl.log(total), is_real)


def prompt_tile(op: Attend, dtype: torch.dtype) -> tuple[int, int]:
    """The rows and heads that one program takes of a long step."""
    heads = min(16, triton.next_power_of_2(op.heads // op.kv_heads))
    is_wide = op.value_width > 128 or dtype == torch.float32
    return (32 if is_wide else 64) // heads, heads


def prepare(
    op: Attend, heads: PrepareHeads, layer: Attention, buffers: list[Tensor], reading: Reading
) -> Tensor:
    """Norms and rotates, keeps keys and values in their pages, and returns the queries."""
    sources: list[Tensor | None] = [*buffers, *[None] * (3 - len(buffers))]
    out = buffers[0].new_empty(len(buffers[0]), op.heads, op.key_width)
    norms = heads.query_norm, heads.key_norm, heads.value_norm
    lanes = triton.next_power_of_2(max(32, op.key_width, op.value_width))
    _prepare[len(out), op.heads + op.kv_heads * (len(buffers) - 1)](
        *sources, *(0 if each is None else each.stride(0) for each in sources), out,
        *entries_of(layer.planes, layer.format), reading.rows, reading.pages, reading.angles,
        *map(norm_tensors, norms), _form(op, layer, reading), rope_form(op.rotation),
        *map(norm_form, norms), lanes, num_warps=max(1, lanes // 256), **OPTIONS,
    )  # fmt: skip
    return out


def attend(
    op: Attend, layer: Attention, queries: Tensor, slopes: Tensor | None, reading: Reading
) -> Tensor:
    count, is_exact = len(queries), queries.dtype == torch.float32
    rows, heads = (1, 16) if count <= MOST_REPLAYED else prompt_tile(op, queries.dtype)
    widest = 128 if is_exact else 256
    lanes = max(16, min(widest, triton.next_power_of_2(op.value_width)))
    keys = max(16, triton.next_power_of_2(op.key_width)) if op.key_width <= 128 else 64
    blocks, pieces = (
        op.kv_heads * triton.cdiv(op.heads // op.kv_heads, heads),
        triton.cdiv(op.value_width, lanes),
    )
    splits = split_count(count * blocks * pieces, 2 * reading.pages.shape[1]) if rows == 1 else 1
    results = Splits(queries, op.value_width, splits)
    is_plain = not (is_exact or layer.format.needs_decoding or lanes > 128)
    tile = 64 if is_plain and rows == 1 else 32  # More would spill registers.
    _attend[count if rows == 1 else len(reading.tiles), blocks, pieces * splits](
        queries, *entries_of(layer.planes, layer.format), reading.rows, reading.pages,
        reading.tiles if rows > 1 else None, slopes, layer.sinks, results.parts, results.log_sums,
        _form(op, layer, reading), op.cache.value_width or op.key_width, rows, heads, keys, lanes,
        tile, splits, precision(queries.dtype),
        num_warps=4 if is_plain else 8, num_stages=2 if is_plain else 1, **OPTIONS,
    )  # fmt: skip
    return results.merged()


def _form(op: Attend, layer: Attention, reading: Reading) -> _Form:
    alibi = op.alibi or Alibi(())
    return _Form(
        op.heads, op.kv_heads, op.key_width, op.value_width, op.scale, op.window or 0, op.is_causal,
        alibi.scale, alibi.round_to_bf16, layer.planes[0].shape[2], reading.pages.shape[1],
    )  # fmt: skip
