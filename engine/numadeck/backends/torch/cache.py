"""The static KV cache: room for the whole context, written in place by position."""

import torch
from torch import Tensor

from numadeck.backends.torch.blocks import quantize_int8
from numadeck.planning.footprint import round_up
from numadeck.settings import KvFormat

_FP16_HEADROOM = 1 << 15


class CacheFormat:
    """How keys or values of one width are kept, as planes of [kv heads, positions, ...]."""

    def __init__(self, format: KvFormat, width: int, dtype: torch.dtype) -> None:
        self._width = width
        self._dtype = dtype
        self._format = format
        if format == "q8_0":
            blocks = round_up(width, 32) // 32
            self._fields = [(32 * blocks, torch.int8), (blocks, _scale_dtype(dtype))]
        elif format == "fp16" and dtype == torch.float32:
            # A gain for each entry keeps values beyond 65,504 in range.
            self._fields = [(width, torch.float16), (1, torch.float32)]
        else:
            # Under bf16 the 16-bit cache is bf16 too, which attention reads without a copy.
            self._fields = [(width, torch.float32 if format == "fp32" else dtype)]
        self.plane_count = len(self._fields)

    def allocate(self, heads: int, context: int, device: torch.device) -> list[Tensor]:
        # A CUDA graph also reads masked positions, which must be finite. Elsewhere, untouched
        # pages cost nothing.
        create = torch.zeros if device.type == "cuda" else torch.empty
        return [create(heads, context, n, dtype=dtype, device=device) for n, dtype in self._fields]

    def extend(self, planes: list[Tensor], slots: Tensor, entries: Tensor) -> Tensor:
        """Write [kv heads, n, width] entries, and return all that the planes hold."""
        for plane, field in zip(planes, self._encode(entries), strict=True):
            plane.index_copy_(1, slots, field.to(plane.dtype))
        if self.plane_count == 1:
            return planes[0].to(self._dtype)
        codes, scales = planes
        if self._format == "fp16":
            return codes * scales
        blocks = torch.unflatten(codes, 2, (-1, 32)).to(self._dtype) * scales.to(
            self._dtype
        ).unsqueeze(3)
        return blocks.flatten(2)[..., : self._width]

    def _encode(self, entries: Tensor) -> tuple[Tensor, ...]:
        if self.plane_count == 1:
            return (entries,)
        if self._format == "fp16":
            gains = (entries.abs().amax(2, keepdim=True) / _FP16_HEADROOM).clamp_min(1)
            return entries / gains, gains
        codes, scales = quantize_int8(entries)
        return codes.flatten(2), scales.squeeze(3)


def _scale_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float16 if dtype == torch.float32 else dtype
