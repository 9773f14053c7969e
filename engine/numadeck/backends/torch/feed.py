"""What attention needs to know about a step's positions, worked out once for all layers."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from numadeck.architectures.operations import Alibi, Attend, Rotation
from numadeck.arrays import Floats
from numadeck.backends.torch.operations import Values
from numadeck.hardware.memo import memoized

SLOTS = "@slots"  # Where the new positions lie within the visible part of the cache.
MASK = "@mask"  # Absent when every query sees all of that part alike.
QUERY_ROPE = "@query_cosines", "@query_sines"
KEY_ROPE = "@key_cosines", "@key_sines"


@dataclass(frozen=True, slots=True)
class View:
    """How a layer sees positions. Layers with equal views share their inputs."""

    rotation: Rotation | None
    key_width: int
    kv_heads: int
    alibi: Alibi | None
    window: int | None

    @staticmethod
    def of(op: Attend) -> "View":
        return View(op.rotation, op.key_width, op.kv_heads, op.alibi, op.window)


@dataclass(frozen=True, slots=True)
class Feed:
    first: int  # The visible part of the cache: `length` positions from `first`.
    length: int
    values: Values


@memoized
def rope_partners(rotation: Rotation, head_width: int) -> tuple[int, ...]:
    """For each value of a head, the one that it rotates with, or itself."""
    partners = np.arange(head_width)
    left, right = _pair_slices(rotation)
    partners[left], partners[right] = partners[right].copy(), partners[left].copy()
    return tuple(partners.tolist())


def build_feed(
    view: View,
    start: int,
    positions: Tensor,
    angles: list[Floats],
    dtype: torch.dtype,
    fixed_length: int | None,
) -> Feed:
    """`fixed_length` shows that much of the cache whatever the position, masking the rest."""
    count = len(positions)
    first = max(0, start + 1 - view.window) if view.window and not fixed_length else 0
    length = fixed_length or start + count - first
    values = {SLOTS: positions - first}
    if view.rotation:
        tables = _rope_tables(view.rotation, view.key_width, angles[view.rotation.table])
        names = (*QUERY_ROPE, *KEY_ROPE)
        for name, table in zip(names, tables, strict=True):
            values[name] = torch.from_numpy(table).to(positions.device, dtype)
    if count > 1 or view.alibi or fixed_length:
        values[MASK] = _mask(view, positions, first, length).to(dtype)
    return Feed(first, length, values)


def _pair_slices(rotation: Rotation) -> tuple[slice, slice]:
    start, stop = rotation.offset, rotation.offset + rotation.width
    if rotation.adjacent_pairs:
        return slice(start, stop, 2), slice(start + 1, stop, 2)
    return slice(start, (start + stop) // 2), slice((start + stop) // 2, stop)


def _rope_tables(rotation: Rotation, head_width: int, angles: Floats) -> tuple[Floats, ...]:
    """Factors on each value of a head and on its partner, for queries and then for keys."""
    half, (left, right) = rotation.width // 2, _pair_slices(rotation)
    angles = angles[:, None, :]
    cosines = np.ones((len(angles), 1, head_width), np.float32)
    sines = np.zeros_like(cosines)
    cosines[..., left] = cosines[..., right] = angles[..., :half]
    sines[..., right] = angles[..., half:-1]
    sines[..., left] = -angles[..., half:-1]
    factor = angles[..., -1:].astype(np.float32)
    return cosines * factor, sines * factor, cosines, sines


def _mask(view: View, positions: Tensor, first: int, length: int) -> Tensor:
    keys = torch.arange(first, first + length, device=positions.device)
    age = positions[:, None] - keys
    unseen = (age < 0) | (age >= view.window) if view.window else age < 0
    if view.alibi is None:
        return torch.where(unseen, -torch.inf, 0.0)
    slopes = torch.tensor(view.alibi.slopes, device=positions.device)[:, None, None]
    dtype = torch.bfloat16 if view.alibi.round_to_bf16 else torch.float32
    at_keys, at_queries = (
        (slopes * at.to(dtype).float()).to(dtype).float() for at in (keys, positions[:, None])
    )
    # Softmax ignores the shift, which keeps the terms that matter small enough for 16 bits.
    mask = ((at_keys - at_queries) * view.alibi.scale).masked_fill(unseen, -torch.inf)
    mask = torch.unflatten(mask, 0, (view.kv_heads, -1))
    return mask.transpose(1, 2).contiguous() if len(positions) == 1 else mask
