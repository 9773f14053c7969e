"""Quantized blocks as planes: one tensor for each field, shaped [rows, blocks, ...]."""

import torch
from torch import Tensor

from numadeck.arrays import Bytes, Floats
from numadeck.backends.torch.unpacking import Groups, six_bit_factors, unpack
from numadeck.formats import FORMATS
from numadeck.settings import Format

Planes = tuple[Tensor, ...]


def split_planes(blocks: Bytes, format: Format) -> Planes:
    """Take GGUF rows apart. The plane of codes comes first. Most formats stay whole."""
    raw = torch.from_numpy(blocks).view(len(blocks), -1, FORMATS[format].block_bytes)

    def half(start: int) -> Tensor:
        return raw[..., start : start + 2].contiguous().view(torch.float16)

    if format == "q8_0":
        return raw[..., 2:].view(torch.int8), half(0)
    if format == "q8align":
        return raw[..., :32].view(torch.int8), raw[..., 32:].contiguous().view(torch.float32)
    if format == "q4_0":
        return raw[..., 2:], half(0)
    if format == "q4_1":
        return raw[..., 4:], half(0), half(2)
    if format == "q4_k":
        return raw[..., 16:], half(0), half(2), *six_bit_factors(raw)
    return (raw,)


def quantize_int8(values: Tensor) -> Planes:
    """Blocks of 32 along the last axis, which is zero-padded: int8 codes and fp32 scales."""
    padded = torch.nn.functional.pad(values.float(), (0, -values.shape[-1] % 32))
    blocks = torch.unflatten(padded, -1, (-1, 32))
    scales = blocks.abs().amax(-1, keepdim=True) / 127
    codes = (blocks / scales.clamp_min(torch.finfo(torch.float32).tiny)).round()
    return codes.to(torch.int8), scales


def quantize(values: Floats, format: Format, importance: Floats | None) -> Bytes:
    """With the native backend's own rounding, for all that GGUF has."""
    if format == "q8align":
        codes, scales = quantize_int8(torch.from_numpy(values))
        return torch.cat((codes.view(torch.uint8), scales.view(torch.uint8)), 2).flatten(1).numpy()
    from numadeck._native import quantize as round_to_blocks

    return round_to_blocks(values, format, importance)


def unpack_groups(planes: Planes, format: Format, table: Tensor | None = None) -> Groups:
    """Blocks that stay whole need their `table`."""
    if table is not None and len(planes) == 1:
        return unpack(planes[0], format, table)
    codes, scale = planes[0], planes[1].float()
    if format in ("q8_0", "q8align"):
        return Groups(codes, scale)
    if format == "q4_0":
        return Groups(_nibbles(codes), scale, scale * -8)
    if format == "q4_1":
        return Groups(_nibbles(codes), scale, planes[2].float())
    return Groups(
        _regroup(_nibbles(torch.unflatten(codes, -1, (4, 32))), 32),
        _regroup(scale * planes[3], 1),
        _regroup(-planes[2].float() * planes[4], 1),
    )


def dequantize(
    planes: Planes, format: Format, dtype: torch.dtype, table: Tensor | None = None
) -> Tensor:
    """[rows, padded columns], worked out in fp32 and rounded once."""
    codes, scales, offsets = unpack_groups(planes, format, table)
    values = codes.float().mul_(scales)
    if offsets is not None:
        values = values.add_(offsets)
    return values.flatten(1).to(dtype)


def _nibbles(packed: Tensor) -> Tensor:
    """All the low halves, then all the high ones."""
    return torch.cat((packed & 15, packed >> 4), -1)


def _regroup(values: Tensor, size: int) -> Tensor:
    return torch.unflatten(values.flatten(1), 1, (-1, size))
