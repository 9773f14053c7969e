"""Memories of entries, indexers, and attention to what they choose, by masks over all entries."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from numadeck.architectures import sparse as spec
from numadeck.architectures.operations import Norm, Rotation
from numadeck.backends.batch import Span
from numadeck.backends.torch.cache import CacheFormat
from numadeck.backends.torch.heads import normed_heads, rope_partners, rope_tables
from numadeck.backends.torch.layers import optional_norm
from numadeck.backends.torch.loading import Loader
from numadeck.backends.torch.operations import Values
from numadeck.backends.torch.spanwise import Angles, Spanwise
from numadeck.planning.plan import PAGE, CachePlan
from numadeck.planning.torch_footprint import MOST_SCORES


class Heads:
    """Cuts rows into normed and rotated heads."""

    def __init__(
        self, count: int, norm: Norm | None, rotation: Rotation | None, loader: Loader
    ) -> None:
        self._count, self._rotation = count, rotation
        self.norm = optional_norm(norm, loader)

    def __call__(self, rows: Tensor, angles: Angles, *, are_queries: bool) -> Tensor:
        """[rows, heads, width]"""
        heads = normed_heads(torch.unflatten(rows, 1, (self._count, -1)), self.norm)
        return self.rotated(heads, angles, are_queries=are_queries)

    def rotated(self, heads: Tensor, angles: Angles, *, are_queries: bool, sign: int = 1) -> Tensor:
        if (rotation := self._rotation) is None:
            return heads
        tables = rope_tables(rotation, heads.shape[2], angles[rotation.table])
        own = tables[:2] if are_queries else tables[2:]
        cosines, sines = (torch.from_numpy(each[:, 0]).to(heads) for each in own)
        partners = heads[..., list(rope_partners(rotation, heads.shape[2]))]
        return heads * cosines + sign * partners * sines


class Remember(Spanwise):
    def __init__(self, op: spec.Remember, pool: int, format: CacheFormat, loader: Loader) -> None:
        super().__init__((op.key, op.value), None)
        self.pool, self.stride, self.window = pool, op.cache.stride or 1, op.cache.window
        self.planes: list[Tensor] = []
        self.cache, self.format = op.cache, format
        self._op, self._device = op, loader.device
        self.keys = Heads(op.cache.kv_heads, op.key_norm, op.rotation, loader)

    def allocate(self, cache: CachePlan, device: torch.device) -> None:
        self.planes = self.format.allocate(cache.pools[self.pool].pages, device)

    def recall(self, span: Span) -> tuple[Tensor, Tensor, Tensor]:
        """The entries that some input of the span sees, and their [kv heads, entries, width]."""
        entries = self.seen(span)
        return entries, *self.read(span, entries)

    def seen(self, span: Span) -> Tensor:
        first = max(0, span.position + 1 - self.window) if self.window else 0
        end = span.position + len(span.inputs)
        return torch.arange(-(-first // self.stride), end // self.stride, device=self._device)

    def made(self, span: Span) -> Tensor:
        """The entries that the span completes."""
        end = span.position + len(span.inputs)
        return torch.arange(span.position // self.stride, end // self.stride, device=self._device)

    def read(self, span: Span, entries: Tensor) -> tuple[Tensor, Tensor]:
        slots = self._slots(span, entries)
        return self.format.decode([plane[0][:, slots] for plane in self.planes])

    def sees(self, span: Span, entries: Tensor) -> Tensor:
        """[inputs, entries]"""
        ends = _ends(span, self._device)
        is_made = entries < ends // self.stride
        return is_made & (entries * self.stride >= ends - self.window) if self.window else is_made

    def _run_span(self, values: Values, span: Span, angles: Angles) -> None:
        op, rows = self._op, slice(-(span.position + 1) % self.stride, None, self.stride)
        keys = self.keys(values[op.key], angles, are_queries=False)[rows]
        cached = (
            torch.unflatten(values[op.value][rows], 1, (keys.shape[1], -1)) if op.value else None
        )
        self.write(span, self.made(span), keys, cached)

    def write(self, span: Span, entries: Tensor, keys: Tensor, cached: Tensor | None) -> None:
        """From [entries, kv heads, width]."""
        slots = self._slots(span, entries)
        for plane, field in zip(self.planes, self.format.encode(keys, cached), strict=True):
            plane[0].index_copy_(1, slots, field.transpose(0, 1))

    def _slots(self, span: Span, entries: Tensor) -> Tensor:
        pages, size = torch.tensor(span.pages[self.pool], device=self._device), PAGE // self.stride
        return pages[entries // size] * size + entries % size


class Choose(Spanwise):
    def __init__(self, op: spec.Choose, memories: Mapping[str, Remember], loader: Loader) -> None:
        super().__init__((op.query, op.weights), op.target)
        self._op, self.memory = op, memories[op.memory]
        self.queries = Heads(op.heads, op.query_norm, op.rotation, loader)

    def _run_span(self, values: Values, span: Span, angles: Angles) -> Tensor:
        op, memory = self._op, self.memory
        entries, keys, _ = memory.recall(span)
        queries = self.queries(values[op.query], angles, are_queries=True).float()
        weights = values[op.weights].float() if op.weights else torch.ones_like(queries[..., 0])
        size = max(1, MOST_SCORES // (op.heads * max(1, len(entries))))
        made = _ends(span, queries.device) // memory.stride
        parts = (
            torch.split(each, size) for each in (queries, weights, memory.sees(span, entries), made)
        )
        return torch.cat([self._lists(keys[0].float(), *each) for each in zip(*parts, strict=True)])

    def _lists(
        self, keys: Tensor, queries: Tensor, weights: Tensor, sees: Tensor, made: Tensor
    ) -> Tensor:
        op, scores = self._op, queries @ keys.t()
        if not op.block:
            scores = (scores.relu() * weights.unsqueeze(2)).sum(1, keepdim=True)
        scores = scores.masked_fill(~sees.unsqueeze(1), -torch.inf)
        if op.block:
            scores = functional.pad(scores, (0, -len(keys) % op.block), value=-torch.inf)
            scores = torch.unflatten(scores, 2, (-1, op.block)).amax(3)
            age = (made - 1) // op.block - torch.arange(scores.shape[2], device=keys.device)
            scores = scores.masked_fill(((age >= 0) & (age < op.forced)).unsqueeze(1), torch.inf)
        scores = functional.pad(scores, (0, max(0, op.count - scores.shape[2])), value=-torch.inf)
        best, items = (each[..., : op.count] for each in scores.sort(descending=True, stable=True))
        items = items.masked_fill(best == -torch.inf, -1).flatten(1)
        return torch.cat((items, made), 1) if op.adds_tail else items


class AttendSparse(Spanwise):
    def __init__(
        self, op: spec.AttendSparse, memories: Mapping[str, Remember], loader: Loader
    ) -> None:
        super().__init__((op.query, *(recall.chosen for recall in op.recalls)), op.target)
        self._op = op
        self.memories = [memories[recall.memory] for recall in op.recalls]
        self.queries = Heads(op.heads, op.query_norm, op.rotation, loader)
        self.sinks = loader.vector(op.sinks) if op.sinks else None

    def _run_span(self, values: Values, span: Span, angles: Angles) -> Tensor:
        op = self._op
        sources = zip(op.recalls, self.memories, strict=True)
        found = zip(*(_recalled(*source, values, span) for source in sources), strict=True)
        keys, cached, sees = (
            torch.cat(each, axis) for each, axis in zip(found, (1, 1, 2), strict=True)
        )
        queries = self.queries(values[op.query], angles, are_queries=True)
        size = max(1, MOST_SCORES // (op.heads * max(1, keys.shape[1])))
        parts = zip(torch.split(queries, size), torch.split(sees, size), strict=True)
        cached = cached[..., : op.value_width]
        result = torch.cat([self._attend(keys, cached, *each) for each in parts])
        if op.rotates_back:
            result = self.queries.rotated(result, angles, are_queries=False, sign=-1)
        return result.flatten(1)

    def _attend(self, keys: Tensor, cached: Tensor, queries: Tensor, sees: Tensor) -> Tensor:
        grouped = torch.unflatten(queries, 1, (len(keys), -1))
        scores = torch.einsum("rhgw,hew->rhge", grouped, keys).float() * self._op.scale
        scores = scores.masked_fill(~sees.unsqueeze(2), -torch.inf).flatten(1, 2)
        # One more score takes the sink's share, or all of it from a query that sees nothing.
        scores = functional.pad(scores, (0, 1), value=-1e30)
        if self.sinks is not None:
            scores[..., -1] = self.sinks
        weights = torch.unflatten(scores.softmax(2)[..., :-1], 1, (len(keys), -1))
        return torch.einsum("rhge,hew->rhgw", weights.to(cached.dtype), cached).flatten(1, 2)


def _recalled(
    recall: spec.Recall, memory: Remember, values: Values, span: Span
) -> tuple[Tensor, Tensor, Tensor]:
    """Keys, values, and which of them each [input, kv head] sees."""
    entries, keys, cached = memory.recall(span)
    sees = memory.sees(span, entries).unsqueeze(1)
    if recall.chosen:
        lists = torch.unflatten(values[recall.chosen], 1, (recall.lists, -1))
        items = (span.position + len(span.inputs)) // (memory.stride * recall.group) + 1
        is_listed = sees.new_zeros(len(lists), recall.lists, 1 + items).scatter_(2, lists + 1, True)
        sees = sees & is_listed[..., 1 + entries // recall.group]
    return keys, cached, sees.expand(-1, len(keys), -1)


def _ends(span: Span, device: torch.device) -> Tensor:
    """[inputs, 1]: how long the sequence is with each input."""
    return torch.arange(len(span.inputs), device=device).unsqueeze(1) + span.position + 1
