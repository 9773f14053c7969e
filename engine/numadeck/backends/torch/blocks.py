"""Quantized blocks as planes: one tensor for each field, shaped [rows, blocks, ...].

Every format decodes as `code · scale + offset` over groups of consecutive values.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from numadeck.arrays import Bytes, Floats
from numadeck.formats import FORMATS
from numadeck.settings import Format

Planes = tuple[Tensor, ...]


class Groups(NamedTuple):
    codes: Tensor  # [rows, groups, values], whole numbers.
    scales: Tensor  # [rows, groups, 1]
    offsets: Tensor | None = None


def split_planes(blocks: Bytes, format: Format) -> Planes:
    """Take GGUF rows apart. The plane of codes comes first."""
    raw = torch.from_numpy(blocks).view(len(blocks), -1, FORMATS[format].block_bytes)

    def half(start: int) -> Tensor:
        return raw[..., start : start + 2].contiguous().view(torch.float16)

    if format == "q8_0":
        return raw[..., 2:].view(torch.int8), half(0)
    if format == "mxfp4":
        return raw[..., 1:], raw[..., :1]
    if format == "q4_0":
        return raw[..., 2:], half(0)
    if format == "q4_1":
        return raw[..., 4:], half(0), half(2)
    if format == "q4_k":
        first, second, shared = raw[..., 4:8], raw[..., 8:12], raw[..., 12:16]
        scales = torch.cat((first & 63, (shared & 15) | (first >> 6 << 4)), -1)
        minimums = torch.cat((second & 63, (shared >> 4) | (second >> 6 << 4)), -1)
        return raw[..., 16:], half(0), half(2), scales, minimums
    return raw[..., :128], half(208), raw[..., 128:192], raw[..., 192:208].view(torch.int8)


def quantize_int8(values: Tensor) -> Planes:
    """Blocks of 32 along the last axis, which is zero-padded: int8 codes and fp32 scales."""
    padded = torch.nn.functional.pad(values.float(), (0, -values.shape[-1] % 32))
    blocks = torch.unflatten(padded, -1, (-1, 32))
    scales = blocks.abs().amax(-1, keepdim=True) / 127
    codes = (blocks / scales.clamp_min(torch.finfo(torch.float32).tiny)).round()
    return codes.to(torch.int8), scales


def quantize(values: Floats, format: Format, importance: Floats | None) -> Planes:
    """Round to q8_0, q4_0 or q8align, with the native backend's own rounding for GGUF's two."""
    if format == "q8align":
        return quantize_int8(torch.from_numpy(values))
    from numadeck._native import quantize as round_to_blocks

    blocks = round_to_blocks(values, format, importance if format == "q4_0" else None)
    return split_planes(blocks, format)


def unpack_groups(planes: Planes, format: Format) -> Groups:
    codes, scale = planes[0], planes[1].float()
    if format == "mxfp4":
        return Groups(_doubled_floats(_nibbles(codes)), powers_of_two(planes[1]) / 2)
    if format in ("q8_0", "q8align"):
        return Groups(codes, scale)
    if format == "q4_0":
        return Groups(_nibbles(codes), scale, scale * -8)
    if format == "q4_1":
        return Groups(_nibbles(codes), scale, planes[2].float())
    if format == "q4_k":
        return Groups(
            _regroup(_nibbles(torch.unflatten(codes, -1, (4, 32))), 32),
            _regroup(scale * planes[3], 1),
            _regroup(-planes[2].float() * planes[4], 1),
        )
    low = _nibbles(torch.unflatten(codes, -1, (2, 64)))
    pairs = torch.unflatten(planes[2], -1, (2, 32))
    high = torch.cat([(pairs >> shift) & 3 for shift in (0, 2, 4, 6)], -1)
    scales = _regroup(scale * planes[3], 1)
    return Groups(_regroup(low | (high << 4), 16), scales, scales * -32)


def dequantize(planes: Planes, format: Format, dtype: torch.dtype) -> Tensor:
    """[rows, padded columns], worked out in fp32 and rounded once."""
    codes, scales, offsets = unpack_groups(planes, format)
    values = codes.float().mul_(scales)
    if offsets is not None:
        values = values.add_(offsets)
    return values.flatten(1).to(dtype)


def powers_of_two(exponents: Tensor) -> Tensor:
    return (exponents.float() - 127).exp2()


def _doubled_floats(codes: Tensor) -> Tensor:
    """Twice the 4-bit floats 0, ½, 1, 1½, 2, 3, 4 and 6, with a sign in the top bit."""
    sizes = (codes & 7).to(torch.int8)
    sizes = sizes + (sizes - 4).clamp_min(0) + 2 * (sizes - 6).clamp_min(0)
    return torch.where(codes > 7, -sizes, sizes)


def _nibbles(packed: Tensor) -> Tensor:
    """All the low halves, then all the high ones."""
    return torch.cat((packed & 15, packed >> 4), -1)


def _regroup(values: Tensor, size: int) -> Tensor:
    return torch.unflatten(values.flatten(1), 1, (-1, size))
