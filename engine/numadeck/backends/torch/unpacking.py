"""How GGUF blocks of [rows, blocks, bytes] become codes and scales, for the formats that no
packed matmul of torch's serves."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from numadeck.codebooks import codebook
from numadeck.formats import FORMATS, Format

_CURVE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FLOATS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
LEVELS = dict.fromkeys(("iq4_nl", "iq4_xs"), _CURVE) | dict.fromkeys(
    ("mxfp4", "nvfp4"), _DOUBLED_FLOATS
)


class Groups(NamedTuple):
    """The values are `code · scale + offset`."""

    codes: Tensor  # [rows, groups, values]
    scales: Tensor  # [rows, groups, 1]
    offsets: Tensor | None = None


def table_for(format: Format) -> Tensor:
    """The levels or the codebook that `unpack` needs on the blocks' device, if any."""
    levels = codebook(format) if FORMATS[format].has_codebook else LEVELS.get(format, ())
    return torch.tensor(levels, dtype=torch.int8)


def unpack(raw: Tensor, format: Format, table: Tensor) -> Groups:
    codes, scales, offsets = _UNPACKERS[format](raw, table)
    scales = scales.flatten(1).unsqueeze(2)
    groups = torch.unflatten(codes.flatten(1), 1, (scales.shape[1], -1))
    return Groups(groups, scales, None if offsets is None else offsets.flatten(1).unsqueeze(2))


def _half(raw: Tensor, at: int) -> Tensor:
    return _from_fp16(_uint16(raw[..., at : at + 2]))


def _from_fp16(bits: Tensor) -> Tensor:
    """By arithmetic, since a trace cannot reinterpret bytes."""
    exponent, fraction = bits >> 10 & 31, bits & 1023
    size = (fraction + 1024 * (exponent > 0)).float() * (exponent.clamp_min(1).float() - 25).exp2()
    return torch.where(exponent == 31, torch.inf, size) * (1 - 2 * (bits >> 15))


def _uint16(raw: Tensor) -> Tensor:
    return raw[..., ::2].int() | raw[..., 1::2].int() << 8


def bit_fields(raw: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` of bytes gives its lowest `bits`, then the next ones, and so on."""
    runs = torch.unflatten(raw, 2, (-1, run))
    return torch.cat([runs >> at & (1 << bits) - 1 for at in range(0, 8, bits)], 3).flatten(2)


def five_bits(raw: Tensor) -> Tensor:
    return bit_fields(raw[..., 4:], 4, 16) | bit_fields(raw[..., :4], 1, 1) << 4


def six_bit_factors(raw: Tensor) -> tuple[Tensor, Tensor]:
    """The scales and minimums of q4_k and q5_k."""
    first, second, shared = raw[..., 4:8], raw[..., 8:12], raw[..., 12:16]
    scales = torch.cat((first & 63, (shared & 15) | (first >> 6 << 4)), -1)
    return scales, torch.cat((second & 63, (shared >> 4) | (second >> 6 << 4)), -1)


def _q5_k(raw: Tensor, table: Tensor) -> Groups:
    scales, minimums = six_bit_factors(raw)
    codes = bit_fields(raw[..., 48:], 4, 32) | bit_fields(raw[..., 16:48], 1, 32) << 4
    return Groups(codes, _half(raw, 0) * scales, -_half(raw, 2) * minimums)


def _q6_k(raw: Tensor, table: Tensor) -> Groups:
    codes = bit_fields(raw[..., :128], 4, 64) | bit_fields(raw[..., 128:192], 2, 32) << 4
    return Groups(codes.to(torch.int8) - 32, _half(raw, 208) * raw[..., 192:208].to(torch.int8))


def _q3_k(raw: Tensor, table: Tensor) -> Groups:
    codes = bit_fields(raw[..., 32:96], 2, 32) | bit_fields(raw[..., :32], 1, 32) << 2
    scales = bit_fields(raw[..., 96:104], 4, 8) | bit_fields(raw[..., 104:108], 2, 4) << 4
    return Groups(codes.to(torch.int8) - 4, _half(raw, 108) * (scales.float() - 32))


def _q2_k(raw: Tensor, table: Tensor) -> Groups:
    scales, minimums = _half(raw, 80) * (raw[..., :16] & 15), _half(raw, 82) * (raw[..., :16] >> 4)
    return Groups(bit_fields(raw[..., 16:80], 2, 32), scales, -minimums)


def _iq4_nl(raw: Tensor, table: Tensor) -> Groups:
    return Groups(table[bit_fields(raw[..., 2:], 4, 16).int()], _half(raw, 0))


def _iq4_xs(raw: Tensor, table: Tensor) -> Groups:
    scales = bit_fields(raw[..., 4:8], 4, 1) | bit_fields(raw[..., 2:4], 2, 1) << 4
    return Groups(
        table[bit_fields(raw[..., 8:], 4, 16).int()], _half(raw, 0) * (scales.float() - 32)
    )


def _mxfp4(raw: Tensor, table: Tensor) -> Groups:
    scales = (raw[..., :1].float() - 127).exp2() / 2
    return Groups(table[bit_fields(raw[..., 1:], 4, 16).int()], scales)


def _nvfp4(raw: Tensor, table: Tensor) -> Groups:
    exponent, fraction = raw[..., :4] >> 3 & 15, raw[..., :4] & 7
    scales = (fraction + 8 * (exponent > 0)) * (exponent.clamp_min(1).float() - 11).exp2()
    return Groups(table[bit_fields(raw[..., 4:], 4, 8).int()], scales * (raw[..., :4] != 127))


def _signed(table: Tensor, entries: Tensor, signs: Tensor) -> Tensor:
    """`signs` has a byte for every eight values."""
    return table[entries.int()].flatten(2) * (1 - 2 * bit_fields(signs, 1, 1).to(torch.int8))


def _with_parity(sevens: Tensor) -> Tensor:
    """The eighth sign makes the count of negative ones even."""
    folded = sevens ^ sevens >> 4
    folded = folded ^ folded >> 2
    return sevens | ((folded ^ folded >> 1) & 1) << 7


def _signs_and_scales(words: Tensor) -> tuple[Tensor, Tensor]:
    """From [..., sub-blocks, 4] bytes: four runs of seven signs, then four bits."""
    low, high = _uint16(words).unbind(3)
    runs = low, low >> 7, low >> 14 | high << 2, high >> 5
    return _with_parity(torch.stack(runs, 3).flatten(2) & 127), 0.5 + (high >> 12)


def _iq3_s(raw: Tensor, table: Tensor) -> Groups:
    entries = raw[..., 2:66].int() | bit_fields(raw[..., 66:74], 1, 1).int() << 8
    scales = _half(raw, 0) * (1 + 2 * bit_fields(raw[..., 106:], 4, 1))
    return Groups(_signed(table, entries, raw[..., 74:106]), scales)


def _iq3_xxs(raw: Tensor, table: Tensor) -> Groups:
    signs, scales = _signs_and_scales(torch.unflatten(raw[..., 66:], 2, (8, 4)))
    return Groups(_signed(table, raw[..., 2:66], signs), _half(raw, 0) * scales * 0.5)


def _iq2_s(raw: Tensor, table: Tensor) -> Groups:
    entries = raw[..., 2:34].int() | bit_fields(raw[..., 66:74], 2, 1).int() << 8
    scales = _half(raw, 0) * (0.5 + bit_fields(raw[..., 74:], 4, 1)) * 0.25
    return Groups(_signed(table, entries, raw[..., 34:66]), scales)


def _iq2_xs(raw: Tensor, table: Tensor) -> Groups:
    both, scales = _uint16(raw[..., 2:66]), 0.5 + bit_fields(raw[..., 66:], 4, 1)
    return Groups(
        _signed(table, both & 511, _with_parity(both >> 9)), _half(raw, 0) * scales * 0.25
    )


def _iq2_xxs(raw: Tensor, table: Tensor) -> Groups:
    entries, rest = torch.unflatten(raw[..., 2:], 2, (8, 2, 4)).unbind(3)
    signs, scales = _signs_and_scales(rest)
    return Groups(_signed(table, entries.flatten(2), signs), _half(raw, 0) * scales * 0.25)


def _moved(table: Tensor, low: Tensor, top: Tensor, is_down: Tensor) -> Tensor:
    """In eighths. The last three have a value for each entry."""
    return 8 * table[low.int() | (top.int() & 7) << 8] + (1 - 2 * is_down.to(torch.int8)).unsqueeze(
        3
    )


def _triples(halves: Tensor) -> Tensor:
    return torch.stack([halves >> at & 7 for at in range(0, 12, 3)], 3).flatten(2)


def _iq1_m(raw: Tensor, table: Tensor) -> Groups:
    more, halves = bit_fields(raw[..., 32:48], 4, 1), _uint16(raw[..., 48:])
    first, second, third, fourth = torch.split(halves >> 12, 1, 2)
    scale = _from_fp16(first | second << 4 | third << 8 | fourth << 12)
    codes = _moved(table, raw[..., :32], more, more >> 3)
    return Groups(codes, scale * (2 * _triples(halves) + 1) / 8)


def _iq1_s(raw: Tensor, table: Tensor) -> Groups:
    more = _uint16(raw[..., 34:])
    codes = _moved(table, raw[..., 2:34], _triples(more), (more >> 15).repeat_interleave(4, 2))
    return Groups(codes, _half(raw, 0) * (2 * (more >> 12 & 7) + 1) / 8)


_UNPACKERS: dict[Format, Callable[[Tensor, Tensor], Groups]] = {
    "q5_0": lambda raw, _: Groups(five_bits(raw[..., 2:]).to(torch.int8) - 16, _half(raw, 0)),
    "q5_1": lambda raw, _: Groups(five_bits(raw[..., 4:]), _half(raw, 0), _half(raw, 2)),
    "iq4_nl": _iq4_nl,
    "q6_k": _q6_k, "q5_k": _q5_k, "q3_k": _q3_k, "q2_k": _q2_k, "iq4_xs": _iq4_xs,
    "mxfp4": _mxfp4, "nvfp4": _nvfp4, "iq3_s": _iq3_s, "iq3_xxs": _iq3_xxs, "iq2_s": _iq2_s,
    "iq2_xs": _iq2_xs, "iq2_xxs": _iq2_xxs, "iq1_m": _iq1_m, "iq1_s": _iq1_s,
}  # fmt: skip
