"""What comes before attention and treats all rows alike: head norms, rotation and encoding."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from numadeck.architectures.operations import Attend, Rotation
from numadeck.arrays import Floats
from numadeck.backends.torch.cache import CacheFormat
from numadeck.backends.torch.layers import Normalizer, optional_norm
from numadeck.backends.torch.loading import Loader
from numadeck.backends.torch.operations import Operation, Values
from numadeck.hardware.memo import memoized

QUERIES = "@queries"  # [rows, kv heads, heads of a group, key width]
_QUERY_ROPE = "@query_cosines", "@query_sines"
_KEY_ROPE = "@key_cosines", "@key_sines"


class Rope(NamedTuple):
    """Layers with equal ropes share their tables."""

    rotation: Rotation
    head_width: int

    def tables(self, angles: list[Floats], device: torch.device, dtype: torch.dtype) -> Values:
        tables = rope_tables(self.rotation, self.head_width, angles[self.rotation.table])
        pairs = zip((*_QUERY_ROPE, *_KEY_ROPE), tables, strict=True)
        return {name: torch.from_numpy(table).to(device, dtype) for name, table in pairs}


class PrepareHeads(Operation):
    """Writes `QUERIES` and the new cache fields, and expects its `rope`'s tables among the values.

    All these names are the same in every layer, so that layers can share one compiled graph.
    """

    def __init__(self, op: Attend, format: CacheFormat, loader: Loader) -> None:
        buffers = tuple(name for name in (op.query, op.key, op.value) if name)
        tables = (*_QUERY_ROPE, *_KEY_ROPE) if op.rotation else ()
        super().__init__((*buffers, *tables), (QUERIES, *(format.names if op.key else ())))
        self.rope = Rope(op.rotation, op.key_width) if op.rotation else None
        self._format = format
        self._heads, self._kv_heads = op.heads, op.kv_heads
        self._key_width, self._value_width = op.key_width, op.cache.value_width
        self.query_norm = optional_norm(op.query_norm, loader)
        self.key_norm = optional_norm(op.key_norm, loader)
        self.value_norm = optional_norm(op.value_norm, loader)
        self._partners: Tensor | None = None
        if op.rotation:
            partners = rope_partners(op.rotation, op.key_width)
            self._partners = torch.tensor(partners, device=loader.device)

    def __call__(self, values: Values) -> None:
        kv_heads, width = self._kv_heads, self._key_width
        queries = values[self.reads[0]].view(-1, kv_heads, self._heads // kv_heads, width)
        values[QUERIES] = self._prepare(queries, self.query_norm, values, _QUERY_ROPE)
        if len(self.writes) == 1:
            return
        keys = values[self.reads[1]].view(-1, kv_heads, 1, width)
        keys = self._prepare(keys, self.key_norm, values, _KEY_ROPE)
        cached = None
        if self._value_width:
            cached = values[self.reads[2]].view(-1, kv_heads, 1, self._value_width)
            cached = normed_heads(cached, self.value_norm)
        for name, field in zip(self._format.names, self._format.encode(keys, cached), strict=True):
            values[name] = field.transpose(0, 2)  # As the planes are.

    def _prepare(
        self, heads: Tensor, norm: Normalizer | None, values: Values, rope: tuple[str, str]
    ) -> Tensor:
        heads = normed_heads(heads, norm)
        if self._partners is None:
            return heads
        partners = heads.gather(3, self._partners.expand_as(heads))
        return (heads * values[rope[0]]).addcmul_(partners, values[rope[1]])


def normed_heads(heads: Tensor, norm: Normalizer | None) -> Tensor:
    """A narrower norm covers the first values of each head."""
    if norm is None:
        return heads
    if norm.width == heads.shape[-1]:
        return norm(heads)
    return torch.cat((norm(heads[..., : norm.width]), heads[..., norm.width :]), -1)


@memoized
def rope_partners(rotation: Rotation, head_width: int) -> tuple[int, ...]:
    """For each value of a head, the one that it rotates with, or itself."""
    partners = np.arange(head_width)
    left, right = _pair_slices(rotation)
    partners[left], partners[right] = partners[right].copy(), partners[left].copy()
    return tuple(partners.tolist())


def _pair_slices(rotation: Rotation) -> tuple[slice, slice]:
    start, stop = rotation.offset, rotation.offset + rotation.width
    if rotation.adjacent_pairs:
        return slice(start, stop, 2), slice(start + 1, stop, 2)
    return slice(start, (start + stop) // 2), slice((start + stop) // 2, stop)


def rope_tables(rotation: Rotation, head_width: int, angles: Floats) -> tuple[Floats, ...]:
    """Factors on each value of a head and on its partner, for queries and then for keys."""
    half, (left, right) = rotation.width // 2, _pair_slices(rotation)
    angles = angles[:, None, None, :]
    cosines = np.ones((len(angles), 1, 1, head_width), np.float32)
    sines = np.zeros_like(cosines)
    cosines[..., left] = cosines[..., right] = angles[..., :half]
    sines[..., right] = angles[..., half:-1]
    sines[..., left] = -angles[..., half:-1]
    factor = angles[..., -1:].astype(np.float32)
    return cosines * factor, sines * factor, cosines, sines
