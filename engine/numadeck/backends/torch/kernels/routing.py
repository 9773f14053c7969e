"""Chooses experts and joins their results, without the host learning which they were."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from numadeck.architectures.operations import Routing
from numadeck.backends.torch.kernels.products import Grouping
from numadeck.backends.torch.kernels.rows import OPTIONS, activate

_LANES = 512


@dataclass(frozen=True)
class _Form:
    experts: int
    top_k: int
    scoring: str
    renormalizes: bool
    groups: int
    top_groups: int
    softcap: float


@triton.jit
def _first_best(ranks: tl.tensor, index: tl.tensor, R: tl.constexpr) -> tl.tensor:
    """Even among scores that are not numbers, it is an expert that exists."""
    is_best = ranks == tl.max(tl.max(ranks, 1), 0)
    return tl.min(tl.min(tl.where(is_best, tl.minimum(index, R.experts - 1), R.experts - 1), 1), 0)


@triton.jit
def _within_best_groups(
    ranks: tl.tensor, group: tl.tensor, member: tl.tensor, R: tl.constexpr
) -> tl.tensor:
    best = tl.max(ranks, 1)
    merit = best
    if R.experts > R.groups:
        place = tl.min(tl.where(ranks == best[:, None], member, R.experts), 1)
        merit += tl.max(tl.where(member == place[:, None], float("-inf"), ranks), 1)
    is_tied = (merit[None, :] == merit[:, None]) & (group[None, :] < group[:, None])
    ahead = tl.sum(((merit[None, :] > merit[:, None]) | is_tied).to(tl.int32), 1)
    return tl.where(ahead[:, None] < R.top_groups, ranks, float("-inf"))


@triton.jit(do_not_specialize=["stride"])
def _choose(
    logits: tl.tensor, stride: tl.tensor, selection_bias: tl.tensor, expert_scales: tl.tensor,
    given: tl.tensor, chosen: tl.tensor, shares: tl.tensor, R: tl.constexpr, GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr, SLOTS: tl.constexpr,
) -> None:  # fmt: skip
    token, group, slot = tl.program_id(0), tl.arange(0, GROUPS), tl.arange(0, SLOTS)
    member = tl.arange(0, MEMBERS)[None, :]
    is_real = (group[:, None] < R.groups) & (member < R.experts // R.groups)
    index = tl.where(is_real, group[:, None] * (R.experts // R.groups) + member, R.experts)
    scores = tl.load(logits + token * stride + index, is_real, 0).to(tl.float32)
    if R.softcap > 0:
        scores = activate(scores / R.softcap, "tanh") * R.softcap
    if R.scoring == "softmax":
        scores = tl.where(is_real, scores, float("-inf"))
        scores = tl.exp(scores - tl.max(tl.max(scores, 1), 0))
        scores /= tl.sum(tl.sum(scores, 1), 0)
    elif R.scoring == "sigmoid":
        scores = activate(scores, "sigmoid")
    else:
        scores = tl.sqrt(activate(scores, "softplus"))
    ranks = tl.where(is_real, scores, float("-inf"))
    if selection_bias is not None:
        ranks += tl.load(selection_bias + index, is_real, 0)
    if R.groups > 1:
        ranks = _within_best_groups(ranks, group, member, R)

    experts, weights = tl.zeros((SLOTS,), tl.int32), tl.zeros((SLOTS,), tl.float32)
    for turn in range(R.top_k):
        if given is not None:
            expert = tl.load(given + token * R.top_k + turn).to(tl.int32)
        else:
            expert = _first_best(ranks, index, R)
            ranks = tl.where(index == expert, float("-inf"), ranks)
        weight = tl.sum(tl.sum(tl.where(index == expert, scores, 0.0), 1), 0)
        experts = tl.where(slot == turn, expert, experts)
        weights = tl.where(slot == turn, weight, weights)
    if R.renormalizes:
        weights /= tl.sum(weights, 0) + 1e-20
    if expert_scales is not None:
        weights *= tl.load(expert_scales + experts)
    tl.store(chosen + token * R.top_k + slot, experts, slot < R.top_k)
    tl.store(shares + token * R.top_k + slot, weights, slot < R.top_k)


@triton.jit
def _join(
    outputs: tl.tensor, shares: tl.tensor, residual: tl.tensor, out: tl.tensor, SCALE: tl.constexpr,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    token, lane = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    total = tl.zeros((LANES,), tl.float32)
    for turn in tl.static_range(TOP_K):
        slot = token * TOP_K + turn
        own = tl.load(outputs + slot * WIDTH + lane, lane < WIDTH, 0).to(tl.float32)
        total += own * tl.load(shares + slot)
    total *= SCALE
    if residual is not None:
        total += tl.load(residual + token * WIDTH + lane, lane < WIDTH, 0).to(tl.float32)
    tl.store(out + token * WIDTH + lane, total, lane < WIDTH)


def choose(
    logits: Tensor,
    routing: Routing,
    selection_bias: Tensor | None,
    expert_scales: Tensor | None,
    given: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The experts and their weights, both [tokens, top_k]."""
    (tokens, count), top_k = logits.shape, routing.top_k
    chosen = logits.new_empty(tokens, top_k, dtype=torch.int32)
    shares = logits.new_empty(tokens, top_k, dtype=torch.float32)
    form = _Form(
        count, top_k, routing.scoring, routing.renormalize,
        routing.groups, routing.top_groups, routing.softcap or 0.0,
    )  # fmt: skip
    sizes = map(triton.next_power_of_2, (routing.groups, count // routing.groups, top_k))
    given = None if given is None else given.contiguous()
    _choose[(tokens,)](
        logits, logits.stride(0), selection_bias, expert_scales, given, chosen, shares,
        form, *sizes, num_warps=1, **OPTIONS,
    )  # fmt: skip
    return chosen, shares


def group(chosen: Tensor, count: int) -> Grouping:
    experts, order = chosen.flatten().sort(stable=True)
    bounds = torch.arange(count + 1, dtype=chosen.dtype, device=chosen.device)
    return Grouping(order, torch.searchsorted(experts, bounds))


def join(outputs: Tensor, shares: Tensor, scale: float, residual: Tensor | None) -> Tensor:
    """Each token's weighted sum, always in the same order."""
    (tokens, top_k), width = shares.shape, outputs.shape[1]
    out = outputs.new_empty(tokens, width)
    residual = None if residual is None else residual.contiguous()
    grid = tokens, triton.cdiv(width, _LANES)
    _join[grid](outputs, shares, residual, out, scale, top_k, width, _LANES, **OPTIONS)
    return out
