"""One layer's part of a page pool. A slot holds one position: page p has slots from p · PAGE on."""

from collections.abc import Sequence

import torch
from torch import Tensor

from numadeck.architectures.operations import PagedCache
from numadeck.backends.torch.blocks import quantize_int8
from numadeck.planning.footprint import round_up
from numadeck.planning.plan import PAGE
from numadeck.settings import KvFormat

_FP16_HEADROOM = 1 << 15


class EntryFormat:
    """How keys or values of one width are kept: as fields, each in a plane of its own."""

    def __init__(self, format: KvFormat, width: int, dtype: torch.dtype) -> None:
        self._width = width
        self._dtype = dtype
        self._format = format
        if format == "q8_0":
            blocks = round_up(width, 32) // 32
            self.fields = [(32 * blocks, torch.int8), (blocks, _scale_dtype(dtype))]
        elif format == "fp16" and dtype == torch.float32:
            # A gain for each entry keeps values beyond 65,504 in range.
            self.fields = [(width, torch.float16), (1, torch.float32)]
        else:
            # Under bf16 the 16-bit cache is bf16 too, which attention reads without a copy.
            self.fields = [(width, torch.float32 if format == "fp32" else dtype)]
        self.needs_decoding = self.fields[0][1] != dtype

    def encode(self, entries: Tensor) -> list[Tensor]:
        if not self.needs_decoding:
            return [entries]
        parts = [entries]
        if self._format == "fp16":
            gains = (entries.abs().amax(-1, keepdim=True) / _FP16_HEADROOM).clamp_min(1)
            parts = [entries / gains, gains]
        elif self._format == "q8_0":
            codes, scales = quantize_int8(entries)
            parts = [codes.flatten(-2), scales.squeeze(-1)]
        return [part.to(dtype) for part, (_, dtype) in zip(parts, self.fields, strict=True)]

    def decode(self, fields: Sequence[Tensor]) -> Tensor:
        if not self.needs_decoding:
            return fields[0]
        values = fields[0].to(self._dtype)
        if self._format == "fp32":
            return values
        if self._format == "fp16":
            return values.mul_(fields[1])
        blocks = torch.unflatten(values, -1, (-1, 32)).mul_(fields[1].to(self._dtype).unsqueeze(-1))
        return blocks.flatten(-2)[..., : self._width]


class CacheFormat:
    """The fields of a kind of cache: those of its keys, then those of its values, if any."""

    def __init__(self, kind: PagedCache, format: KvFormat, dtype: torch.dtype) -> None:
        self._heads, self._page = kind.kv_heads, PAGE // (kind.stride or 1)
        self._keys = EntryFormat(format, kind.key_width, dtype)
        self._values = EntryFormat(format, kind.value_width, dtype) if kind.value_width else None
        self._fields = self._keys.fields + (self._values.fields if self._values else [])
        self.names = tuple(f"@field{index}" for index in range(len(self._fields)))
        self.key_fields = len(self._keys.fields)
        self.needs_decoding = self._keys.needs_decoding

    def allocate(self, pages: int, device: torch.device) -> list[Tensor]:
        """Planes of [1, kv heads, slots, field width]. Only written slots are ever read."""
        return [
            torch.empty(1, self._heads, pages * self._page, width, dtype=dtype, device=device)
            for width, dtype in self._fields
        ]

    def encode(self, keys: Tensor, values: Tensor | None) -> list[Tensor]:
        fields = self._keys.encode(keys)
        if self._values is None or values is None:
            return fields
        return fields + self._values.encode(values)

    def decode(self, fields: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Keys and values. Latent attention gets whole keys for both, as kernels want one width."""
        split = self.key_fields
        keys = self._keys.decode(fields[:split])
        return keys, self._values.decode(fields[split:]) if self._values else keys


def _scale_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float16 if dtype == torch.float32 else dtype
