"""An indexer: scores the entries that a row sees, and lists the best.

Scores have room for the whole context, but only those up to a row's position are written or read.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from numadeck.architectures.sparse import Choose
from numadeck.backends.torch.kernels.entries import times_keys
from numadeck.backends.torch.kernels.memories import Memory, slot_of
from numadeck.backends.torch.kernels.rows import OPTIONS, by_rows, precision
from numadeck.backends.torch.kernels.spans import POSITION, SPAN, about
from numadeck.backends.torch.kernels.splits import split_count
from numadeck.planning.torch_footprint import MOST_SCORES

_LANES = 2048  # Scores that the selection looks at together.
_MOST_SPLITS = 256  # Scores need no merging, so one row may have all the programs.


@dataclass(frozen=True)
class _Form:
    heads: int
    count: int
    adds_tail: bool
    is_by_head: bool
    block: int
    forced: int
    stride: int
    items: int  # The most that a list can choose from.


@triton.jit
def _ordinal(score: tl.tensor) -> tl.tensor:
    """An integer that compares as the float does."""
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _score(
    queries: tl.tensor, weights: tl.tensor, weight_stride: tl.tensor, keys: tl.tuple,
    pages: tl.tensor, rows: tl.tensor, out: tl.tensor, C: tl.constexpr, M: tl.constexpr,
    BH: tl.constexpr, BK: tl.constexpr, TILE: tl.constexpr, ITEMS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """A row's programs take its tiles of entries in turn. A tile makes ITEMS scores."""
    row = tl.program_id(0).to(tl.int64)
    made, span = (about(rows, row, POSITION) + 1) // C.stride, about(rows, row, SPAN)
    # While the list has room for all, the selection reads no scores.
    stop = tl.where(made > C.count * C.block, made, 0)
    for begin in range(tl.program_id(1) * TILE, stop, tl.num_programs(1) * TILE):
        entry = begin + tl.arange(0, TILE)
        is_seen = entry < made
        slot = slot_of(pages, span, 0, entry, is_seen, M)
        total = tl.zeros((TILE,), tl.float32)
        for done in range(0, C.heads, BH):
            head = done + tl.arange(0, BH)
            own = queries + (row * C.heads + tl.minimum(head, C.heads - 1)) * M.key_width
            scores = times_keys(own, keys, slot, is_seen, M.key_width, BK, PRECISION)
            if C.is_by_head:
                scores = tl.where(is_seen[None, :], scores, float("-inf"))
                best = tl.max(tl.reshape(scores, (BH, ITEMS, TILE // ITEMS)), 2)
                item = (begin // C.block + tl.arange(0, ITEMS))[None, :]
                age = (made - 1) // C.block - item
                best = tl.where(age < C.forced, float("inf"), best)
                cell = out + (row * C.heads + head[:, None]) * C.items + item
                tl.store(cell, _ordinal(best), (head < C.heads)[:, None] & (age >= 0))
            else:
                share = (head < C.heads).to(tl.float32)
                if weights is not None:
                    share *= tl.load(weights + row * weight_stride + head, head < C.heads, 0)
                total += tl.sum(tl.maximum(scores, 0.0) * share[:, None], 0)
        if not C.is_by_head:
            tl.store(out + row * C.items + entry, _ordinal(total), is_seen)


@triton.jit
def _least_taken(
    scores: tl.tensor, items: tl.tensor, COUNT: tl.constexpr, LANES: tl.constexpr
) -> tl.tuple:
    """The COUNT-th largest score, found a byte at a time, and how many of its equals are taken."""
    bins = tl.arange(0, 256)
    found, wanted = tl.full((), 0, tl.int32), tl.full((), COUNT, tl.int32)
    for byte in range(4):
        lowest = tl.where(byte == 0, -128, found * 256)  # The first byte has the sign.
        counts = tl.zeros((256,), tl.int32)
        for begin in range(0, items, LANES):
            item = begin + tl.arange(0, LANES)
            own = tl.load(scores + item, item < items, 0) >> 24 - 8 * byte
            is_alike = (item < items) & (own >= lowest) & (own <= lowest + 255)
            counts += tl.histogram(tl.where(is_alike, own - lowest, 0), 256, is_alike)
        is_above = tl.cumsum(counts, 0, reverse=True) < wanted
        found = lowest + (255 - tl.sum(is_above.to(tl.int32), 0))
        wanted -= tl.sum(tl.where(lowest + bins > found, counts, 0), 0)
    return found, wanted


@triton.jit
def _select(
    scores: tl.tensor, rows: tl.tensor, out: tl.tensor, C: tl.constexpr, COUNT: tl.constexpr,
    LANES: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each list. Of equal scores the earliest are taken."""
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    place = row * tl.num_programs(1) + tl.program_id(1)
    scores += place * C.items
    out += place * (COUNT + 1 if C.adds_tail else COUNT)
    made = (about(rows, row, POSITION) + 1) // C.stride
    items = (made + C.block - 1) // C.block
    if C.adds_tail:
        tl.store(out + COUNT, made)
    if items <= COUNT:
        for start in range(0, COUNT, LANES):
            at = start + lane
            tl.store(out + at, tl.where(at < items, at, -1), at < COUNT)
    else:
        least, equals = _least_taken(scores, items, COUNT, LANES)
        taken = tl.full((), 0, tl.int32)
        for begin in range(0, items, LANES):
            item = begin + lane
            own = tl.load(scores + item, item < items, 0)
            is_equal = (item < items) & (own == least)
            is_early = tl.cumsum(is_equal.to(tl.int32), 0) <= equals
            is_taken = (item < items) & (own > least) | is_equal & is_early
            rank = taken + tl.cumsum(is_taken.to(tl.int32), 0) - 1
            tl.store(out + rank, item, is_taken & (rank < COUNT))
            equals -= tl.sum(is_equal.to(tl.int32), 0)
            taken += tl.sum(is_taken.to(tl.int32), 0)


def choose(
    op: Choose, queries: Tensor, weights: Tensor | None, memory: Memory, rows: Tensor
) -> Tensor:
    """[rows, lists end to end], each in ascending order."""
    block, lists, entries = op.block or 1, op.heads if op.block else 1, memory.form.most_entries
    form = _Form(
        op.heads, op.count, op.adds_tail, bool(op.block), block, op.forced, memory.form.stride,
        triton.cdiv(entries, block),
    )  # fmt: skip
    weights = None if weights is None else by_rows(weights)
    out = queries.new_empty(len(queries), op.target_width, dtype=torch.int64)
    step = min(len(queries), max(1, MOST_SCORES // (lists * form.items)))
    scores = queries.new_empty(step, lists, form.items, dtype=torch.int32)
    is_exact, tile = queries.dtype == torch.float32, max(64, block)
    heads = max(16, min(32 if is_exact else 64, triton.next_power_of_2(op.heads)))
    keys = max(16, min(32 if is_exact else 64, triton.next_power_of_2(memory.form.key_width)))
    for start in range(0, len(queries), step):
        own = slice(start, start + step)
        count = len(out[own])
        _score[count, split_count(count, triton.cdiv(entries, tile), _MOST_SPLITS)](
            queries[own], None if weights is None else weights[own],
            0 if weights is None else weights.stride(0), memory.keys, memory.pages, rows[own],
            scores, form, memory.form, heads, keys, tile, tile // block, precision(queries.dtype),
            num_warps=8, num_stages=1, **OPTIONS,
        )  # fmt: skip
        _select[count, lists](
            scores, rows[own], out[own], form, op.count, _LANES, num_warps=8, maxnreg=255, **OPTIONS
        )
    return out
