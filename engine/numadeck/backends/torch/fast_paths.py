"""torch's fused operations, their plain twins, and the check at load that compares them."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from numadeck.backends.torch.matrices import BlockMatrix, Int4Matrix, Int8Matrix
from numadeck.backends.torch.memory import is_out_of_memory
from numadeck.monitor import Monitor

FUSED_ATTENTION = "fused attention"
PIECEWISE_ATTENTION = "piecewise attention"
FUSED_NORM = "fused RMS norm"
KERNEL_NAMES = {"int4": "packed int4 matmul", "int8": "packed int8 matmul"}

# Each case yields pairs of a fast result and the plain one, from these random numbers.
_Random = Callable[..., Tensor]
_Pairs = Iterable[tuple[Tensor, Tensor]]


def fused_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scale)


def plain_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    scores = (q.float() @ k.float().transpose(-1, -2)) * scale
    if mask is not None:
        scores = scores + mask
    return (scores.softmax(-1) @ v.float()).to(q.dtype)


def piecewise_attention(q: Tensor, pieces: Sequence[tuple[Tensor, Tensor]], scale: float) -> Tensor:
    """Unmasked attention over pieces of keys and values, without joining them. For the CPU."""
    attend = torch._scaled_dot_product_flash_attention_for_cpu
    results, log_sums = zip(*(attend(q, k, v, scale=scale) for k, v in pieces), strict=True)
    shares = torch.stack(log_sums).softmax(0).unsqueeze(-1)
    return (torch.stack(results) * shares).sum(0).to(q.dtype)


def fused_rms_norm(values: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return torch.rms_norm(values, weight.shape, weight, epsilon)


def plain_rms_norm(values: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return values * (values.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight


def checked_fast_paths(
    names: Iterable[str], device: torch.device, dtype: torch.dtype, monitor: Monitor
) -> tuple[str, ...]:
    """Those of `names` that agree with their plain twins here. The rest get a warning."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    kept = []
    for name in names:
        if problem := _problem(_CASES[name], random, max(1e-4, 4 * torch.finfo(dtype).eps)):
            monitor.warn(f"torch's {name} {problem} on {device}; using the slower plain one.")
        else:
            kept.append(name)
    return tuple(kept)


def _problem(case: Callable[[_Random], _Pairs], random: _Random, tolerance: float) -> str | None:
    try:
        for fast, plain in case(random):
            error = float((fast.float() - plain.float()).abs().max() / plain.abs().max())
            if not error <= tolerance:
                return f"disagrees with its reference (relative error {error:.2g})"
    except (RuntimeError, AttributeError, TypeError) as failure:
        if is_out_of_memory(failure):
            raise
        return f"failed ({first_line(failure)})"
    return None


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _attention_case(random: _Random) -> _Pairs:
    keys, values = random(2, 1, 24, 64)[:, :, :19], random(2, 1, 24, 64)[:, :, :19]
    causal = torch.full_like(random(5, 19), -torch.inf).triu(15)
    padding = causal[:2, None, None]
    for q, k, v, mask in (
        (random(1, 2, 3, 64), keys.transpose(0, 1), values.transpose(0, 1), None),
        (random(2, 2, 3, 64), random(2, 2, 19, 64), random(2, 2, 19, 64), padding),
        (random(2, 3, 5, 64), keys.expand(-1, 3, -1, -1), values.expand(-1, 3, -1, -1), causal),
    ):
        yield fused_attention(q, k, v, mask, 0.125), plain_attention(q, k, v, mask, 0.125)


def _piecewise_case(random: _Random) -> _Pairs:
    q, k, v = random(1, 2, 3, 64), random(1, 2, 19, 64), random(1, 2, 19, 64)
    pieces = [(k[:, :, part], v[:, :, part]) for part in (slice(12), slice(12, 19))]
    yield piecewise_attention(q, pieces, 0.125), plain_attention(q, k, v, None, 0.125)


def _norm_case(random: _Random) -> _Pairs:
    arguments = random(3, 72).float(), random(72).float(), 1e-5
    yield fused_rms_norm(*arguments), plain_rms_norm(*arguments)


def _int4_case(random: _Random) -> _Pairs:
    # Both tilings, and a matrix long enough to be packed in several chunks.
    for rows, blocks in ((32, 3), (288, 128)):
        codes = (random(rows, blocks, 16).float() * 64 + 128).clamp(0, 255).to(torch.uint8)
        planes = codes, (random(rows, blocks, 1) / 16).half()
        inputs = random(3, 32 * blocks)
        fast = Int4Matrix(planes, "q4_0", 32 * blocks, inputs.dtype).multiply(inputs)
        yield fast, BlockMatrix(planes, "q4_0", 32 * blocks).multiply(inputs.float())


def _int8_case(random: _Random) -> _Pairs:
    codes = (random(19, 3, 32) * 50).clamp(-127, 127).to(torch.int8)
    planes = codes, (random(19, 3, 1) / 128).half()
    inputs = random(2, 72)
    fast = Int8Matrix(planes, 72, inputs.dtype).multiply(inputs)
    yield fast, BlockMatrix(planes, "q8_0", 72).multiply(inputs.float())


_CASES: dict[str, Callable[[_Random], _Pairs]] = {
    FUSED_ATTENTION: _attention_case,
    PIECEWISE_ATTENTION: _piecewise_case,
    FUSED_NORM: _norm_case,
    KERNEL_NAMES["int4"]: _int4_case,
    KERNEL_NAMES["int8"]: _int8_case,
}
