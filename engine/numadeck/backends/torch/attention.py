"""Attention over the static cache."""

import torch
from torch import Tensor

from numadeck.architectures import operations as spec
from numadeck.backends.torch.cache import CacheFormat
from numadeck.backends.torch.fast_paths import FUSED_ATTENTION, fused_attention, plain_attention
from numadeck.backends.torch.feed import KEY_ROPE, MASK, QUERY_ROPE, SLOTS, View, rope_partners
from numadeck.backends.torch.layers import Normalizer, optional_norm
from numadeck.backends.torch.loading import Loader
from numadeck.backends.torch.operations import Operation, Values
from numadeck.settings import KvFormat


class Attend(Operation):
    """Expects its `view`'s inputs, and its cache planes cut to that view, among the values.

    Their names are the same in every layer, so that layers can share one compiled graph.
    """

    def __init__(self, op: spec.Attend, loader: Loader, kv: KvFormat) -> None:
        self._keys = CacheFormat(kv, op.key_width, loader.dtype)
        self._values = CacheFormat(kv, op.value_width, loader.dtype) if op.value else None
        count = self._keys.plane_count * (2 if op.value else 1)
        self.plane_names = tuple(f"@cache{index}" for index in range(count))
        buffers = (op.query, op.key, op.value) if op.value else (op.query, op.key)
        inputs = (SLOTS, MASK, *QUERY_ROPE, *KEY_ROPE, *self.plane_names)
        super().__init__((*buffers, *inputs), (op.target,))
        self.view = View.of(op)
        self._heads, self._kv_heads = op.heads, op.kv_heads
        self._key_width, self._value_width = op.key_width, op.value_width
        self._score_scale = op.scale
        self._query_norm = optional_norm(op.query_norm, loader)
        self._key_norm = optional_norm(op.key_norm, loader)
        self._partners: Tensor | None = None
        if op.rotation:
            partners = rope_partners(op.rotation, op.key_width)
            self._partners = torch.tensor(partners, device=loader.device)
        self._attend = fused_attention if FUSED_ATTENTION in loader.fast_paths else plain_attention

    def new_cache(self, context: int, device: torch.device) -> list[Tensor]:
        formats = [self._keys, self._values] if self._values else [self._keys]
        return [plane for f in formats for plane in f.allocate(self._kv_heads, context, device)]

    def __call__(self, values: Values) -> None:
        group, width = self._heads // self._kv_heads, self._key_width
        queries = values[self.reads[0]].view(-1, self._heads, width)
        queries = self._prepare(queries, self._query_norm, values, QUERY_ROPE)
        keys, cached = self._extend_cache(values)
        if queries.shape[0] == 1:
            # A group's heads go in as rows, so that their keys and values are read once.
            queries = queries.reshape(self._kv_heads, 1, group, width)
        else:
            queries = torch.unflatten(queries, 1, (self._kv_heads, group)).permute(1, 2, 0, 3)
            keys, cached = keys.expand(-1, group, -1, -1), cached.expand(-1, group, -1, -1)
        result = self._attend(queries, keys, cached, values.get(MASK), self._score_scale)
        if self._values is None:
            result = result[..., : self._value_width]
        if values[SLOTS].shape[0] != 1:
            result = result.permute(2, 0, 1, 3)
        values[self.writes[0]] = result.reshape(-1, self._heads * self._value_width)

    def _extend_cache(self, values: Values) -> tuple[Tensor, Tensor]:
        """All visible keys and values, as [kv heads, 1, positions, width]."""
        planes, slots = [values[name] for name in self.plane_names], values[SLOTS]
        split = self._keys.plane_count
        keys = values[self.reads[1]].view(-1, self._kv_heads, self._key_width)
        keys = self._prepare(keys, self._key_norm, values, KEY_ROPE)
        keys = self._keys.extend(planes[:split], slots, keys.transpose(0, 1)).unsqueeze(1)
        if self._values is None:
            # Fused kernels want equal widths, so whole keys go in and the result is cut.
            return keys, keys
        new = values[self.reads[2]].view(-1, self._kv_heads, self._value_width)
        return keys, self._values.extend(planes[split:], slots, new.transpose(0, 1)).unsqueeze(1)

    def _prepare(
        self, heads: Tensor, norm: Normalizer | None, values: Values, rope: tuple[str, str]
    ) -> Tensor:
        if norm is not None and norm.width == self._key_width:
            heads = norm(heads)
        elif norm is not None:
            heads = torch.cat((norm(heads[..., : norm.width]), heads[..., norm.width :]), 2)
        if self._partners is None:
            return heads
        partners = heads.gather(2, self._partners.expand_as(heads))
        return (heads * values[rope[0]]).addcmul_(partners, values[rope[1]])
