"""Where a step's spans write and read their pages, worked out once for all layers alike.

No slot is read that its span cannot see: others may hold NaN, which a mask would not hide.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from numadeck.architectures.operations import Alibi
from numadeck.backends.batch import Span, SpanError
from numadeck.planning.plan import PAGE, CachePlan

# Copying this many numbers of keys, and as many of values, costs about one more call of attention.
_CALL_COST_ON_CPU, _CALL_COST = 1 << 16, 1 << 22

Indices = NDArray[np.int64]
Run = tuple[int, int]  # The first of some consecutive slots, and their number.


class View(NamedTuple):
    """How a layer sees positions. Layers with equal views share a feed."""

    pool: int
    kv_heads: int
    key_width: int
    window: int | None
    alibi: Alibi | None
    is_causal: bool = True


@dataclass(frozen=True, slots=True)
class Reading:
    """One call of attention: for the rows of one span, or for several spans of one row each."""

    rows: slice | Tensor
    # Runs are read where they lie. A tensor picks [spans, kv heads, positions] entries to copy
    # out of planes whose heads lie end to end.
    source: list[Run] | Tensor
    mask: Tensor | None  # None when every query sees all of that alike.
    is_decoding: bool  # Whether each row is a span of its own.


@dataclass(frozen=True, slots=True)
class Feed:
    slots: Tensor  # Where each row is written.
    readings: list[Reading]

    def tensors(self) -> list[Tensor]:
        fields = [field for r in self.readings for field in (r.rows, r.source, r.mask)]
        return [self.slots, *(field for field in fields if isinstance(field, Tensor))]


class _Sight:
    """The positions that a span sees, from `first` to `end`, and their pages."""

    def __init__(self, span: Span, row: int, view: View, pool_pages: int) -> None:
        self.row, self.count, self.position = row, len(span.inputs), span.position
        self.first = max(0, span.position + 1 - view.window) if view.window else 0
        self.end = span.position + self.count
        self.length = self.end - self.first
        start, stop = self.first // PAGE, -(-self.end // PAGE)
        self._pages = pages = span.pages[view.pool][start:stop]
        if len(pages) < stop - start or min(pages) < 0 or max(pages) >= pool_pages:
            raise SpanError(f"a span lacks pages for positions {self.first} to {self.end}")

    def slots(self, positions: Indices) -> Indices:
        pages = np.asarray(self._pages, np.int64)
        return pages[positions // PAGE - self.first // PAGE] * PAGE + positions % PAGE

    def runs(self) -> list[Run]:
        bounds: list[list[int]] = []
        for page in self._pages:
            if bounds and bounds[-1][1] == page * PAGE:
                bounds[-1][1] += PAGE
            else:
                bounds.append([page * PAGE, (page + 1) * PAGE])
        bounds[0][0] += self.first % PAGE
        bounds[-1][1] -= -self.end % PAGE
        return [(start, stop - start) for start, stop in bounds]


class FeedBuilder:
    """No reading copies more positions than the context has, which bounds the scratch memory."""

    def __init__(
        self,
        view: View,
        spans: Sequence[Span],
        cache: CachePlan,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._view, self._device, self._dtype = view, device, dtype
        self._pages, self._most_copied = cache.pools[view.pool].pages, cache.context
        cost = _CALL_COST_ON_CPU if device.type == "cpu" else _CALL_COST
        self._call_cost = cost // (view.kv_heads * view.key_width)  # In positions.
        self._sights, row = [], 0
        for span in spans:
            self._sights.append(_Sight(span, row, view, self._pages))
            row += len(span.inputs)

    def fitted(self, most_runs: int) -> Feed:
        """Reads in place wherever that is cheaper, if a span lies in at most `most_runs` runs."""
        readings, batched = [], []
        for sight in self._sights:
            if sight.count == 1 and sight.length < self._call_cost:
                batched.append(sight)
            elif (reading := self._in_place(sight, most_runs)) is not None:
                readings.append(reading)
            elif sight.count == 1:
                batched.append(sight)
            else:
                readings.append(self._copied([sight], sight.length, is_padded=False))
        for group in self._groups(batched):
            lengths = {sight.length for sight in group}
            alone = self._in_place(group[0], most_runs) if len(group) == 1 else None
            readings.append(alone or self._copied(group, max(lengths), is_padded=len(lengths) > 1))
        return self._feed(readings)

    def fixed(self, length: int) -> Feed:
        """For one-token spans that end within `length`. Only the tensors' values depend on them."""
        length = min(length, self._view.window or length)
        size, sights = max(1, self._most_copied // length), self._sights
        groups = [sights[start : start + size] for start in range(0, len(sights), size)]
        return self._feed([self._copied(group, length, is_padded=True) for group in groups])

    def _feed(self, readings: list[Reading]) -> Feed:
        slots = [sight.slots(np.arange(sight.position, sight.end)) for sight in self._sights]
        return Feed(self._tensor(np.concatenate(slots)), readings)

    def _groups(self, sights: list[_Sight]) -> Iterator[list[_Sight]]:
        """A span joins longer ones unless padding it costs more than a call of its own."""
        groups: list[list[_Sight]] = []
        for sight in sorted(sights, key=lambda sight: -sight.length):
            longest = groups[-1][0].length if groups else 0
            fits = groups and (len(groups[-1]) + 1) * longest <= self._most_copied
            if fits and longest - sight.length <= self._call_cost:
                groups[-1].append(sight)
            else:
                groups.append([sight])
        return (sorted(group, key=lambda sight: sight.row) for group in groups)

    def _in_place(self, sight: _Sight, most_runs: int) -> Reading | None:
        runs, is_masked = sight.runs(), sight.count > 1 or self._view.alibi is not None
        worthwhile = 1 if is_masked else 1 + sight.length // max(1, self._call_cost)
        if len(runs) > min(most_runs, worthwhile):
            return None
        mask = self._mask([sight], sight.length) if is_masked else None
        return Reading(slice(sight.row, sight.row + sight.count), runs, mask, sight.count == 1)

    def _copied(self, sights: list[_Sight], length: int, *, is_padded: bool) -> Reading:
        """Padding repeats a span's last position, under the mask."""
        slots = [s.slots(np.arange(s.first, s.first + length).clip(max=s.end - 1)) for s in sights]
        heads = torch.arange(self._view.kv_heads, device=self._device) * (self._pages * PAGE)
        source = self._tensor(np.stack(slots))[:, None] + heads[:, None]
        first, last = sights[0], sights[-1]
        rows: slice | Tensor = slice(first.row, last.row + last.count)
        if last.row - first.row >= len(sights):
            rows = self._tensor(np.array([sight.row for sight in sights]))
        is_masked = is_padded or first.count > 1 or self._view.alibi is not None
        mask = self._mask(sights, length) if is_masked else None
        return Reading(rows, source, mask, first.count == 1)

    def _mask(self, sights: list[_Sight], length: int) -> Tensor:
        """Shaped for the queries as `Attention` arranges them."""
        view, is_decoding = self._view, sights[0].count == 1
        queries = self._tensor(np.concatenate([np.arange(s.position, s.end) for s in sights]))
        firsts = self._tensor(np.array([sight.first for sight in sights]))
        keys = firsts[:, None] + torch.arange(length, device=self._device)
        age = queries[:, None] - keys
        unseen = (
            age < 0 if view.is_causal or is_decoding else torch.zeros_like(age, dtype=torch.bool)
        )
        if view.window:
            unseen = unseen | (age.abs() >= view.window)
        if view.alibi is None:
            mask = torch.where(unseen, -torch.inf, 0.0).to(self._dtype)
            return mask[:, None, None] if is_decoding else mask
        mask = _alibi(view.alibi, queries[:, None], keys).masked_fill(unseen, -torch.inf)
        mask = torch.unflatten(mask.to(self._dtype), 0, (view.kv_heads, -1))
        return mask.permute(2, 0, 1, 3).contiguous() if is_decoding else mask

    def _tensor(self, indices: Indices) -> Tensor:
        return torch.from_numpy(indices).to(self._device)


def _alibi(alibi: Alibi, queries: Tensor, keys: Tensor) -> Tensor:
    """[heads, queries, keys], from their positions."""
    slopes = torch.tensor(alibi.slopes, device=keys.device)[:, None, None]
    dtype = torch.bfloat16 if alibi.round_to_bf16 else torch.float32
    at_keys, at_queries = (
        (slopes * at.to(dtype).float()).to(dtype).float() for at in (keys, queries)
    )
    # Softmax ignores the shift, which keeps the terms that matter small enough for 16 bits.
    return (at_keys - at_queries) * alibi.scale
