"""A step of few rows splits each softmax among several programs, whose results are then merged."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from numadeck.backends.torch.kernels.rows import OPTIONS
from numadeck.planning.torch_footprint import MOST_SPLITS, PROGRAMS

UNSEEN = tl.constexpr(-1e30)  # The score of what is not there.


def split_count(programs: int, tiles: int, most: int = MOST_SPLITS) -> int:
    """For so many programs, each of which would have up to so many tiles to itself."""
    wanted = min(triton.cdiv(PROGRAMS, programs), tiles, most)
    return int(triton.next_power_of_2(max(1, wanted)))


@triton.jit
def _merge(
    parts: tl.tensor, log_sums: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr,
    SPLITS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    head, lane = tl.program_id(0), tl.program_id(1) * LANES + tl.arange(0, LANES)
    place = head * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_sums + place)
    odds = tl.exp(logs - tl.max(logs, 0))
    own = tl.load(parts + place[:, None] * WIDTH + lane[None, :], (lane < WIDTH)[None, :], 0)
    mixed = tl.sum(own * odds[:, None], 0) / tl.sum(odds, 0)
    tl.store(out + head * WIDTH + lane, mixed, lane < WIDTH)


class Splits:
    """Room for each split's result, and for the logarithm of its softmax's sum."""

    def __init__(self, queries: Tensor, width: int, count: int) -> None:
        rows, heads, _ = queries.shape
        self._out = self.parts = queries.new_empty(rows, heads * width)
        self.log_sums: Tensor | None = None
        if count > 1:
            self.log_sums = queries.new_empty(rows, heads, count, dtype=torch.float32)
            self.parts = self.log_sums.new_empty(rows, heads, count, width)

    def merged(self) -> Tensor:
        if self.log_sums is not None:
            rows, heads, count, width = self.parts.shape
            grid = rows * heads, triton.cdiv(width, 128)
            _merge[grid](self.parts, self.log_sums, self._out, width, count, 128, **OPTIONS)
        return self._out
