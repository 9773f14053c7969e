"""Memories of entries: where an entry lies among the pages, and the kernel that keeps it."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from numadeck.architectures import sparse as spec
from numadeck.backends.torch.kernels.entries import Entries, entries_of, keep
from numadeck.backends.torch.kernels.heads import norm_tensors, read_head, rope_form
from numadeck.backends.torch.kernels.rows import OPTIONS, by_rows, norm_form
from numadeck.backends.torch.kernels.spans import POSITION, SPAN, about
from numadeck.backends.torch.sparse import Remember
from numadeck.planning.plan import PAGE


@dataclass(frozen=True)
class MemoryForm:
    kv_heads: int
    key_width: int
    value_width: int  # As stored: that of the keys, where they lend their start.
    stride: int
    window: int
    page: int  # Entries in one.
    pages: int  # Of one sequence.
    slots: int  # Of one KV head, in its pool.

    @property
    def most_entries(self) -> int:
        return self.pages * self.page


class Memory(NamedTuple):
    """As a step sees it."""

    keys: Entries
    values: Entries
    pages: Tensor
    form: MemoryForm


def memory_of(twin: Remember, pages: Tensor) -> Memory:
    cache = twin.cache
    form = MemoryForm(
        cache.kv_heads, cache.key_width, cache.value_width or cache.key_width, twin.stride,
        twin.window or 0, PAGE // twin.stride, pages.shape[1], twin.planes[0].shape[2],
    )  # fmt: skip
    return Memory(*entries_of(twin.planes, twin.format), pages, form)


@triton.jit
def slot_of(
    pages: tl.tensor, span: tl.tensor, kv: tl.tensor, entry: tl.tensor, is_seen: tl.tensor,
    M: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    page = tl.load(pages + span * M.pages + entry // M.page, is_seen, 0)
    return tl.cast(kv, tl.int64) * M.slots + page * M.page + entry % M.page


@triton.jit
def _remember(
    key: tl.tensor, key_stride: tl.tensor, value: tl.tensor, value_stride: tl.tensor,
    keys: tl.tuple, values: tl.tuple, pages: tl.tensor, rows: tl.tensor, norm: tl.tuple,
    angles: tl.tensor, M: tl.constexpr, R: tl.constexpr, N: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    row, kv, lane = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, LANES)
    position = about(rows, row, POSITION)
    ends_run = (position + 1) % M.stride == 0
    if angles is not None:
        angles += row * (R.width + 1)
    if ends_run:
        slot = slot_of(pages, about(rows, row, SPAN), kv, position // M.stride, ends_run, M)
        cell = key + row * key_stride + kv * M.key_width
        keep(read_head(cell, lane, norm, angles, R, N, M.key_width), keys, slot, M.key_width)
        if value is not None:
            own = tl.load(
                value + row * value_stride + kv * M.value_width + lane, lane < M.value_width, 0
            )
            keep(own.to(tl.float32), values, slot, M.value_width)


def remember(
    op: spec.Remember,
    twin: Remember,
    key: Tensor,
    value: Tensor | None,
    memory: Memory,
    rows: Tensor,
    angles: Tensor | None,
) -> None:
    key, value = by_rows(key), None if value is None else by_rows(value)
    form, norm = memory.form, twin.keys.norm
    lanes = triton.next_power_of_2(max(32, form.key_width, form.value_width))
    _remember[len(key), form.kv_heads](
        key, key.stride(0), value, 0 if value is None else value.stride(0),
        memory.keys, memory.values, memory.pages, rows, norm_tensors(norm), angles,
        form, rope_form(op.rotation), norm_form(norm), lanes, num_warps=max(1, lanes // 256),
        **OPTIONS,
    )  # fmt: skip
