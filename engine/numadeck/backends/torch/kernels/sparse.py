"""Attention that reads only the entries in a row's lists and windows, in one softmax."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from numadeck.architectures.sparse import AttendSparse, Recall
from numadeck.backends.torch.kernels.entries import Entries, recall, times_keys
from numadeck.backends.torch.kernels.memories import Memory, MemoryForm, slot_of
from numadeck.backends.torch.kernels.rows import OPTIONS, precision
from numadeck.backends.torch.kernels.spans import POSITION, SPAN, about
from numadeck.backends.torch.kernels.splits import UNSEEN, Splits, split_count
from numadeck.backends.torch.span_tables import MOST_REPLAYED

_HEADS, _TILE = 16, 32  # Of one program. More would spill registers.


class _Source(NamedTuple):
    keys: Entries
    cached: Entries  # Triton takes the name `values` for its own.
    pages: Tensor
    chosen: Tensor | None


@dataclass(frozen=True)
class _SourceForm:
    memory: MemoryForm
    lists: int
    length: int  # Of one list, or 0 where all within the window is seen.
    group: int

    @property
    def most_entries(self) -> int:
        memory = self.memory
        return self.length * self.group or memory.window // memory.stride or memory.most_entries


@dataclass(frozen=True)
class _Form:
    heads: int
    kv_heads: int
    key_width: int
    value_width: int
    scale: float
    sources: tuple[_SourceForm, ...]


@triton.jit
def _take_in(
    sums: tl.tuple, source: tl.tuple, queries: tl.tensor, rows: tl.tensor, kv: tl.tensor,
    split: tl.tensor, column: tl.tensor, A: tl.constexpr, AT: tl.constexpr, BK: tl.constexpr,
    TILE: tl.constexpr, SPLITS: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Carries a softmax on over every SPLITS-th tile of one memory's entries."""
    S: tl.constexpr = A.sources[AT]
    M: tl.constexpr = S.memory
    top, total, mixed = sums
    row = tl.program_id(0).to(tl.int64)
    length, span = about(rows, row, POSITION) + 1, about(rows, row, SPAN)
    oldest, made = 0, length // M.stride
    if M.window > 0:
        oldest = (tl.maximum(length - M.window, 0) + M.stride - 1) // M.stride
    first, stop = oldest, made
    if source.chosen is not None:
        first, stop = 0, S.length * S.group
        listed = source.chosen + (row * S.lists + kv % S.lists) * S.length
    for begin in range(first + split * TILE, stop, SPLITS * TILE):
        entry = begin + tl.arange(0, TILE)
        if source.chosen is not None:
            item = tl.load(listed + entry // S.group, entry < stop, -1).to(tl.int32)
            entry = item * S.group + entry % S.group
        is_seen = (entry >= oldest) & (entry < made)
        if tl.max(is_seen.to(tl.int32), 0) > 0:  # Early in a sequence, most of a list is padding.
            slot = slot_of(source.pages, span, kv, entry, is_seen, M)
            scores = times_keys(queries, source.keys, slot, is_seen, A.key_width, BK, PRECISION)
            scores = tl.where(is_seen[None, :], scores * A.scale, UNSEEN)
            higher = tl.maximum(top, tl.max(scores, 1))
            odds, fade = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
            cached = recall(source.cached, slot, is_seen, column, M.value_width)
            cached = cached.to(queries.dtype.element_ty)
            mixed = tl.dot(
                odds.to(cached.dtype), cached, mixed * fade[:, None], input_precision=PRECISION
            )
            top, total = higher, total * fade + tl.sum(odds, 1)
    return top, total, mixed


@triton.jit
def _attend_sparse(
    queries: tl.tensor, sources: tl.tuple, rows: tl.tensor, sinks: tl.tensor, out: tl.tensor,
    log_sums: tl.tensor, A: tl.constexpr, BH: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    TILE: tl.constexpr, SPLITS: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """One row, BH heads that share their keys, BV values, and every SPLITS-th tile."""
    GROUP: tl.constexpr = A.heads // A.kv_heads
    BLOCKS: tl.constexpr = (GROUP + BH - 1) // BH
    kv, split = tl.program_id(1) // BLOCKS, tl.program_id(2) % SPLITS
    member = tl.program_id(1) % BLOCKS * BH + tl.arange(0, BH)
    head = kv * GROUP + tl.minimum(member, GROUP - 1)
    place = tl.program_id(0).to(tl.int64) * A.heads + head
    column = tl.program_id(2) // SPLITS * BV + tl.arange(0, BV)
    top, total = tl.full((BH,), UNSEEN, tl.float32), tl.zeros((BH,), tl.float32)
    if sinks is not None:
        top = tl.where(split == 0, tl.load(sinks + head), top)
        total += (split == 0).to(tl.float32)
    sums = top, total, tl.zeros((BH, BV), tl.float32)
    for at in tl.static_range(len(A.sources)):
        sums = _take_in(
            sums, sources[at], queries + place * A.key_width, rows, kv, split, column, A, at,
            BK, TILE, SPLITS, PRECISION,
        )  # fmt: skip
    top, total, mixed = sums
    total = tl.where(total == 0, 1.0, total)
    place = place * SPLITS + split
    is_stored = (member < GROUP)[:, None] & (column < A.value_width)[None, :]
    tl.store(
        out + place[:, None] * A.value_width + column[None, :], mixed / total[:, None], is_stored
    )
    if SPLITS > 1:
        tl.store(log_sums + place, top + tl.log(total), member < GROUP)


def attend(
    op: AttendSparse,
    queries: Tensor,
    memories: Sequence[Memory],
    lists: Sequence[Tensor | None],
    sinks: Tensor | None,
    rows: Tensor,
) -> Tensor:
    """There is a memory for each of the recalls, and lists for those that have them."""
    pairs = map(_source, op.recalls, memories, lists)
    sources, forms = zip(*pairs, strict=True)
    (count, _, width), kv_heads = queries.shape, memories[0].form.kv_heads
    widest = 128 if queries.dtype == torch.float32 else 256
    lanes = max(16, min(widest, triton.next_power_of_2(op.value_width)))
    blocks = kv_heads * triton.cdiv(op.heads // kv_heads, _HEADS)
    pieces = triton.cdiv(op.value_width, lanes)
    tiles = triton.cdiv(max(each.most_entries for each in forms), _TILE)
    splits = split_count(count * blocks * pieces, tiles) if count <= MOST_REPLAYED else 1
    results = Splits(queries, op.value_width, splits)
    _attend_sparse[count, blocks, pieces * splits](
        queries, sources, rows, sinks, results.parts, results.log_sums,
        _Form(op.heads, kv_heads, width, op.value_width, op.scale, forms), _HEADS,
        max(16, min(64, triton.next_power_of_2(width))), lanes, _TILE, splits,
        precision(queries.dtype), num_warps=8, num_stages=1, maxnreg=255, **OPTIONS,
    )  # fmt: skip
    return results.merged()


def _source(op: Recall, memory: Memory, chosen: Tensor | None) -> tuple[_Source, _SourceForm]:
    length = 0 if chosen is None else chosen.shape[1] // op.lists
    chosen = None if chosen is None else chosen.contiguous()
    source = _Source(memory.keys, memory.values, memory.pages, chosen)
    return source, _SourceForm(memory.form, op.lists, length, op.group)
