"""Kernels that treat each row by itself: norms, activations and the end of a product."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from numadeck.architectures.operations import Activation, Clamp
from numadeck.backends.torch.layers import Normalizer

OPTIONS = {"enable_fp_fusion": True}  # Of every launch. Triton means to change its default.
_LANES = 1024


class Ending(NamedTuple):
    """What becomes of a product's sums. Gated ones are the gate's rows, and then those of `up`."""

    bias: Tensor | None = None
    activation: Activation = "identity"
    is_gated: bool = False
    clamp: Clamp | None = None
    scale: float = 1.0
    residual: Tensor | None = None

    def arguments(self) -> dict[str, Any]:
        clamp = self.clamp or Clamp(0.0)
        form = _EndingForm(
            self.activation, self.is_gated, clamp.limit, clamp.sharpness, clamp.offset, self.scale
        )
        residual = None if self.residual is None else self.residual.contiguous()
        return {"bias": self.bias, "residual": residual, "E": form}


@dataclass(frozen=True)
class _EndingForm:
    activation: str
    is_gated: bool
    limit: float
    sharpness: float
    offset: float
    scale: float


@dataclass(frozen=True)
class NormForm:
    width: int  # 0 for no norm.
    epsilon: float = 0.0
    is_centered: bool = False


def norm_form(norm: Normalizer | None) -> NormForm:
    return NormForm(norm.width, norm.epsilon, norm.centered) if norm else NormForm(0)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(tl.minimum(-x, 80.0, propagate_nan=tl.PropagateNan.ALL)))


@triton.jit
def activate(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "silu":
        x *= sigmoid(x)
    elif KIND == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif KIND == "gelu_tanh":
        x *= sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif KIND == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif KIND == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif KIND == "sigmoid":
        x = sigmoid(x)
    elif KIND == "softplus":
        rest = tl.exp(-tl.abs(x))
        x = tl.maximum(x, 0.0) + tl.where(rest < 1e-3, rest - rest * rest / 2, tl.log(1 + rest))
    elif KIND == "tanh":
        x = 2 * sigmoid(2 * x) - 1
    return x


@triton.jit
def store_ended(
    first: tl.tensor, second: tl.tensor, out: tl.tensor, residual: tl.tensor, place: tl.tensor,
    is_real: tl.tensor, E: tl.constexpr,
) -> None:  # fmt: skip
    """`second` is only for a gate. The bias has been added."""
    if E.is_gated:
        if E.limit > 0:
            first = tl.minimum(first, E.limit) * E.sharpness
            second = (tl.minimum(tl.maximum(second, -E.limit), E.limit) + E.offset) / E.sharpness
        result = activate(first, tl.constexpr(E.activation)) * second
    else:
        result = activate(first, tl.constexpr(E.activation))
    result *= E.scale
    if residual is not None:
        result += tl.load(residual + place, is_real, 0).to(tl.float32)
    tl.store(out + place, result, is_real)


@triton.jit
def _end(
    sums: tl.tensor, out: tl.tensor, bias: tl.tensor, residual: tl.tensor, E: tl.constexpr,
    WIDTH: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    row, lane = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    cell, is_real = sums + row * WIDTH * (2 if E.is_gated else 1) + lane, lane < WIDTH
    first = tl.load(cell, is_real, 0).to(tl.float32)
    second = first
    if E.is_gated:
        second = tl.load(cell + WIDTH, is_real, 0).to(tl.float32)
    if bias is not None:
        first += tl.load(bias + lane, is_real, 0).to(tl.float32)
        if E.is_gated:
            second += tl.load(bias + WIDTH + lane, is_real, 0).to(tl.float32)
    store_ended(first, second, out, residual, row * WIDTH + lane, is_real, E)


def end(sums: Tensor, ending: Ending) -> Tensor:
    """For a product that torch has made."""
    if ending.bias is None and ending.residual is None and ending[1:5] == Ending()[1:5]:
        return sums
    out = sums.new_empty(len(sums), width := sums.shape[1] // (1 + ending.is_gated))
    grid = len(sums), triton.cdiv(width, _LANES)
    _end[grid](sums.contiguous(), out, **ending.arguments(), WIDTH=width, LANES=_LANES, **OPTIONS)
    return out


@triton.jit
def moments(x: tl.tensor, lane: tl.tensor, N: tl.constexpr) -> tl.tuple:
    """The mean to take away and the factor to apply, from the first values of `x`."""
    x, mean = tl.where(lane < N.width, x, 0.0), 0.0
    if N.is_centered:
        mean = tl.sum(x, 0) / N.width
        x = tl.where(lane < N.width, x - mean, 0.0)
    return mean, tl.rsqrt(tl.sum(x * x, 0) / N.width + N.epsilon)


@triton.jit(do_not_specialize=["stride"])
def _normalize(
    x: tl.tensor, stride: tl.tensor, out: tl.tensor, gain: tl.tensor, bias: tl.tensor,
    group_gains: tl.tensor, residual: tl.tensor, N: tl.constexpr, GROUPS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:  # fmt: skip
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    column, is_real = tl.program_id(1) * N.width + lane, lane < N.width
    values = tl.load(x + row * stride + column, is_real, 0).to(tl.float32)
    mean, factor = moments(values, lane, N)
    values = (values - mean) * factor * tl.load(gain + lane, is_real, 0)
    if bias is not None:
        values += tl.load(bias + lane, is_real, 0)
    if group_gains is not None:
        values *= tl.load(group_gains + column, is_real, 0)
    place = row * (GROUPS * N.width) + column
    if residual is not None:
        values += tl.load(residual + place, is_real, 0).to(tl.float32)
    tl.store(out + place, values, is_real)


def normalize(x: Tensor, norm: Normalizer, residual: Tensor | None = None) -> Tensor:
    x, out, lanes = by_rows(x), x.new_empty(x.shape), triton.next_power_of_2(norm.width)
    groups = x.shape[1] // norm.width
    residual = None if residual is None else residual.contiguous()
    _normalize[len(x), groups](
        x, x.stride(0), out, norm.weight, norm.bias, norm.by_group, residual,
        norm_form(norm), groups, lanes, num_warps=max(1, min(16, lanes // 256)), **OPTIONS,
    )  # fmt: skip
    return out


def by_rows(x: Tensor) -> Tensor:
    """Kernels take a stride between rows, but none within one."""
    return x if x.stride(1) == 1 else x.contiguous()


def precision(dtype: torch.dtype) -> str:
    """Tensor cores round fp32 inputs to ten bits, unless they take three passes."""
    return "tf32x3" if dtype == torch.float32 else "tf32"
