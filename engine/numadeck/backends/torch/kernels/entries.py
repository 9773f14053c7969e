"""Device functions that write and read a cache's entries, in any KV format."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from numadeck.backends.torch.cache import CacheFormat


class Entries(NamedTuple):
    """The planes of keys or of values. Scales are for blocks of 32, or one for each entry."""

    data: Tensor
    scales: Tensor | None


def entries_of(planes: Sequence[Tensor], format: CacheFormat) -> tuple[Entries, Entries]:
    """Keys and values. Latent attention takes its values from the keys."""
    keys, values = planes[: format.key_fields], planes[format.key_fields :] or planes
    return Entries(keys[0], (*keys, None)[1]), Entries(values[0], (*values, None)[1])


@triton.jit
def keep(x: tl.tensor, entries: tl.tuple, entry: tl.tensor, WIDTH: tl.constexpr) -> None:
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
def recall(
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
def times_keys(
    queries: tl.tensor, keys: tl.tuple, entry: tl.tensor, is_seen: tl.tensor, WIDTH: tl.constexpr,
    BK: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[queries, entries], from where each query begins."""
    scores = tl.zeros((queries.shape[0], entry.shape[0]), tl.float32)
    for done in range(0, WIDTH, BK):
        column = done + tl.arange(0, BK)
        query = tl.load(queries[:, None] + column[None, :], (column < WIDTH)[None, :], 0)
        own = recall(keys, entry, is_seen, column, WIDTH).to(query.dtype)
        scores = tl.dot(query, tl.trans(own), scores, input_precision=PRECISION)
    return scores
