"""Attention over pages, with every length read on the device."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from numadeck.architectures.operations import Alibi, Attend, Rotation
from numadeck.backends.torch.attention import Attention
from numadeck.backends.torch.heads import PrepareHeads
from numadeck.backends.torch.kernels.rows import OPTIONS, moments, norm_form, precision
from numadeck.backends.torch.kernels.spans import END_ROW, PAGE, POSITION, SPAN, about
from numadeck.backends.torch.span_tables import MOST_REPLAYED

_PROGRAMS = 256  # That a step of few rows is cut into, to occupy every multiprocessor.
_MOST_SPLITS = 32
_UNSEEN = tl.constexpr(-1e30)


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
    rope_width: int
    rope_offset: int
    has_adjacent_pairs: bool
    slots: int  # Of one KV head, in its pool.
    pages: int  # Of one sequence.


class Entries(NamedTuple):
    """The planes of keys or of values. Scales are for blocks of 32, or one for each entry."""

    data: Tensor
    scales: Tensor | None


class Reading(NamedTuple):
    """A step's tables, for one layer."""

    rows: Tensor
    pages: Tensor
    tiles: Tensor
    angles: Tensor | None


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
def _head(
    cell: tl.tensor, norm: tl.tuple, angles: tl.tensor, A: tl.constexpr, N: tl.constexpr,
    WIDTH: tl.constexpr, LANES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Normed, and rotated if there are angles."""
    lane = tl.arange(0, LANES)
    x = tl.load(cell + lane, lane < WIDTH, 0).to(tl.float32)
    if N.width > 0:
        mean, factor = moments(x, lane, N)
        x = _normed(x, lane, mean, factor, norm[0], norm[1], N)
    if angles is not None:
        HALF: tl.constexpr = A.rope_width // 2
        place = lane - A.rope_offset
        turns = (place >= 0) & (place < A.rope_width)
        if A.has_adjacent_pairs:
            pair, is_left = place // 2, place % 2 == 0
            other = tl.where(is_left, lane + 1, lane - 1)
        else:
            pair, is_left = place % HALF, place < HALF
            other = tl.where(is_left, lane + HALF, lane - HALF)
        other = tl.where(turns, other, 0)
        partner = tl.load(cell + other).to(tl.float32)
        if N.width > 0:
            partner = _normed(partner, other, mean, factor, norm[0], norm[1], N)
        sine = tl.load(angles + HALF + pair, turns, 0)
        x = x * tl.load(angles + pair, turns, 1) + partner * tl.where(is_left, -sine, sine)
    return x


@triton.jit
def _keep(x: tl.tensor, entries: tl.tuple, entry: tl.tensor, WIDTH: tl.constexpr) -> None:
    """As `EntryFormat.encode` does."""
    LANES: tl.constexpr = x.shape[0]
    lane = tl.arange(0, LANES)
    if entries.scales is None:
        tl.store(entries.data + entry * WIDTH + lane, x, lane < WIDTH)
    elif entries.data.dtype.element_ty == tl.int8:
        BLOCKS: tl.constexpr = (WIDTH + 31) // 32
        blocks, block = tl.reshape(x, (LANES // 32, 32)), tl.arange(0, LANES // 32)
        scales = tl.max(tl.abs(blocks), 1) / 127
        codes = tl.floor(blocks / tl.maximum(scales, 1e-37)[:, None] + 0.5).to(tl.int8)
        cell = entries.data + entry * (32 * BLOCKS) + lane
        tl.store(cell, tl.reshape(codes, (LANES,)), lane < 32 * BLOCKS)
        tl.store(entries.scales + entry * BLOCKS + block, scales, block < BLOCKS)
    else:
        gain = tl.maximum(tl.max(tl.abs(x), 0) / 32768, 1.0)
        tl.store(entries.data + entry * WIDTH + lane, x / gain, lane < WIDTH)
        tl.store(entries.scales + entry, gain)


@triton.jit
def _recall(
    entries: tl.tuple, entry: tl.tensor, is_seen: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """[entries, columns]. What the span cannot see may be NaN, so it is never read."""
    entry, mask = entry[:, None], is_seen[:, None] & (column < WIDTH)[None, :]
    if entries.scales is None:
        values = tl.load(entries.data + entry * WIDTH + column[None, :], mask, 0)
    elif entries.data.dtype.element_ty == tl.int8:
        BLOCKS: tl.constexpr = (WIDTH + 31) // 32
        values = tl.load(entries.data + entry * (32 * BLOCKS) + column[None, :], mask, 0)
        scales = tl.load(entries.scales + entry * BLOCKS + column[None, :] // 32, mask, 0)
        values = values.to(tl.float32) * scales.to(tl.float32)
    else:
        values = tl.load(entries.data + entry * WIDTH + column[None, :], mask, 0).to(tl.float32)
        values *= tl.load(entries.scales + entry, is_seen[:, None], 0)
    return values


@triton.jit
def _prepare(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, query_stride: tl.tensor,
    key_stride: tl.tensor, value_stride: tl.tensor, out: tl.tensor, keys: tl.tuple,
    values: tl.tuple, rows: tl.tensor, pages: tl.tensor, angles: tl.tensor, query_norm: tl.tuple,
    key_norm: tl.tuple, value_norm: tl.tuple, A: tl.constexpr, QN: tl.constexpr, KN: tl.constexpr,
    VN: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each query head, key head and value head of a row."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if angles is not None:
        angles += row * (A.rope_width + 1)
    if head < A.heads:
        cell = query + row * query_stride + head * A.key_width
        x = _head(cell, query_norm, angles, A, QN, A.key_width, LANES)
        if angles is not None:
            x *= tl.load(angles + A.rope_width)
        lane = tl.arange(0, LANES)
        tl.store(out + (row * A.heads + head) * A.key_width + lane, x, lane < A.key_width)
    elif key is not None:
        kv, position = (head - A.heads) % A.kv_heads, about(rows, row, POSITION)
        page = tl.load(pages + about(rows, row, SPAN) * A.pages + position // PAGE)
        entry = kv.to(tl.int64) * A.slots + page * PAGE + position % PAGE
        if head < A.heads + A.kv_heads:
            own = key + row * key_stride + kv * A.key_width
            _keep(_head(own, key_norm, angles, A, KN, A.key_width, LANES), keys, entry, A.key_width)
        elif value is not None:
            own = value + row * value_stride + kv * A.value_width
            kept = _head(own, value_norm, None, A, VN, A.value_width, LANES)
            _keep(kept, values, entry, A.value_width)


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
    top, total = tl.full((BT * BH,), _UNSEEN, tl.float32), tl.zeros((BT * BH,), tl.float32)
    if sinks is not None:
        top = tl.where(split == 0, tl.load(sinks + head), top)
        total += (split == 0).to(tl.float32)
    mixed = tl.zeros((BT * BH, BV), tl.float32)
    for begin in range((first // TILE + split) * TILE, stop, SPLITS * TILE):
        at = begin + tl.arange(0, TILE)
        is_kept = (at >= first) & (at < stop)
        slot = tl.load(pages + begin // PAGE) * PAGE + at % PAGE
        entry = kv.to(tl.int64) * A.slots + slot
        own = _recall(keys, entry, is_kept, width, A.key_width).to(query.dtype)
        scores = tl.dot(query, tl.trans(own), input_precision=PRECISION)
        if A.key_width > BK:
            for done in range(BK, A.key_width, BK):
                more = tl.load(queries + done, (done + width < A.key_width)[None, :], 0)
                rest = _recall(keys, entry, is_kept, done + width, A.key_width).to(query.dtype)
                scores = tl.dot(more, tl.trans(rest), scores, input_precision=PRECISION)
        scores *= A.scale
        if slopes is not None:
            scores += _alibi(tl.load(slopes + head)[:, None], position, at[None, :], A)
        age = position - at[None, :]
        is_seen = is_kept[None, :] & (age >= 0 if A.is_causal else age == age)
        if A.window > 0:
            is_seen &= tl.abs(age) < A.window
        scores = tl.where(is_seen, scores, _UNSEEN)
        higher = tl.maximum(top, tl.max(scores, 1))
        odds, fade = tl.where(is_seen, tl.exp(scores - higher[:, None]), 0.0), tl.exp(top - higher)
        cached = _recall(values, entry, is_kept, column, STORED).to(query.dtype)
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


@triton.jit
def _merge(
    parts: tl.tensor, log_sums: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr,
    SPLITS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    head, lane = tl.program_id(0), tl.program_id(1) * LANES + tl.arange(0, LANES)
    place = head * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_sums + place)
    odds = tl.exp(logs - tl.max(logs, 0))
    own = tl.load(parts + place[:, None] * WIDTH + lane[None, :], (lane < WIDTH)[None, :], 0)
    mixed = tl.sum(own * odds[:, None], 0) / tl.sum(odds, 0)
    tl.store(out + head * WIDTH + lane, mixed, lane < WIDTH)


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
        *_entries(layer), reading.rows, reading.pages, reading.angles,
        *((norm.weight, norm.bias) if norm else None for norm in norms),
        _form(op, layer, reading), *map(norm_form, norms), lanes, num_warps=max(1, lanes // 256),
        **OPTIONS,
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
    splits = 1
    if rows == 1:
        wanted = triton.cdiv(_PROGRAMS, count * blocks * pieces)
        splits = min(
            _MOST_SPLITS, *map(triton.next_power_of_2, (wanted, 2 * reading.pages.shape[1]))
        )
    out = parts = queries.new_empty(count, op.heads * op.value_width)
    log_sums = None
    if splits > 1:
        log_sums = queries.new_empty(count, op.heads, splits, dtype=torch.float32)
        parts = log_sums.new_empty(*log_sums.shape, op.value_width)
    is_plain = not (is_exact or layer.format.needs_decoding or lanes > 128)
    tile = 64 if is_plain and rows == 1 else 32  # More would spill registers.
    _attend[count if rows == 1 else len(reading.tiles), blocks, pieces * splits](
        queries, *_entries(layer), reading.rows, reading.pages, reading.tiles if rows > 1 else None,
        slopes, layer.sinks, parts, log_sums, _form(op, layer, reading),
        op.cache.value_width or op.key_width, rows, heads, keys, lanes, tile,
        splits, precision(queries.dtype),
        num_warps=4 if is_plain else 8, num_stages=2 if is_plain else 1, **OPTIONS,
    )  # fmt: skip
    if splits > 1:
        grid = count * op.heads, triton.cdiv(op.value_width, 128)
        _merge[grid](parts, log_sums, out, op.value_width, splits, 128, **OPTIONS)
    return out


def _entries(layer: Attention) -> tuple[Entries, Entries]:
    """Latent attention takes its values from the keys."""
    size = layer.format.key_fields
    keys, values = layer.planes[:size], layer.planes[size:] or layer.planes
    return Entries(keys[0], (*keys, None)[1]), Entries(values[0], (*values, None)[1])


def _form(op: Attend, layer: Attention, reading: Reading) -> _Form:
    alibi, rope = op.alibi or Alibi(()), op.rotation or Rotation(0, 0)
    return _Form(
        op.heads, op.kv_heads, op.key_width, op.value_width, op.scale, op.window or 0, op.is_causal,
        alibi.scale, alibi.round_to_bf16, rope.width, rope.offset, rope.adjacent_pairs,
        layer.planes[0].shape[2], reading.pages.shape[1],
    )  # fmt: skip
